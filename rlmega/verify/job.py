"""One rank's way through the checks. It builds the parts of a run as a job does, and in the same order."""

import contextlib
import functools
import time
from collections.abc import Iterator

import torch
import torch.distributed as dist
from megatron.core import parallel_state

from rlmega.distributed.watchdog import Terminated
from rlmega.distributed.world import World, pick_dtype
from rlmega.megatron.host_optimizer import HostOptimizer
from rlmega.megatron.mesh import Mesh
from rlmega.megatron.model import Model
from rlmega.plan.launch import settle_budgets
from rlmega.plan.scenario import Scenario
from rlmega.rollout.fleet import Fleet
from rlmega.runs.display import Display
from rlmega.runs.metrics import Metrics
from rlmega.trainer import job
from rlmega.trainer.arrival import Arrival
from rlmega.trainer.handoff import Handoff, Inference
from rlmega.trainer.needs import needed_models
from rlmega.verify.audit import Audit, open_audited
from rlmega.verify.engines import Engines, SharedEngines
from rlmega.verify.finding import Finding, judged
from rlmega.verify.layout import LayoutCheck
from rlmega.verify.probes import Probes
from rlmega.verify.report import Report
from rlmega.verify.request import Request
from rlmega.verify.resume import ResumeCheck, memory_shortage
from rlmega.verify.runner import Runner
from rlmega.verify.separate import SeparateEngines, rollout_logs
from rlmega.verify.sync import SyncCheck
from rlmega.verify.timing import Timing


class Verification(job.Job):
    """The scenario's config is the request's, with a scratch folder as the run's."""

    def __init__(self, request: Request, scenario: Scenario, arrival: Arrival, display: Display) -> None:
        super().__init__(scenario, arrival, display)
        self._request = request
        self._probes = Probes(self._config, self._inputs)
        self._models: dict[str, Model] = {}
        self._inference: Inference | None = None
        self._audit: Audit | None = None
        self._shortage = ""

    def failed_checks(self) -> list[str]:
        world = self._join()
        with self._stack, self._watchdog.blaming():
            self._check_job(world)
            self._shortage = memory_shortage(self._config, self._inputs, world)
            self._watchdog.can_save = True  # so a signal waits for the check's end, and the scratch folders go
            report = Report(self._request, world, self._config.run_folder / "logs", self._display.say)
            with self._dismissing():
                self._check(world, Runner(world, report, self._watchdog, self._announce))
                report.finish(lambda: rollout_logs(self._links) if self._links else {})
            self._watchdog.part()
        world.barrier()
        parallel_state.destroy_model_parallel()
        dist.destroy_process_group()
        return report.failed

    def _check(self, world: World, runner: Runner) -> None:
        config = self._config
        dtype = pick_dtype(config.model.dtype, world.device)
        for line in [self._describe_model(world, dtype), *settle_budgets(self._scenario, world.gather)]:
            self._display.say(line)
        if self._scenario.shares_gpus:  # SGLang goes on starting beside what follows
            self._inference, self._audit = open_audited(config, self._inputs, world, self._watchdog, self._stack)
        mesh = Mesh(world, config.parallel, config.trainer.seed)
        for needed in reversed(needed_models(config, self._inputs)):
            if needed.trains:
                check = LayoutCheck(needed, self._scenario, mesh, dtype, self._probes, self._request.layers)
                runner.run(check.names, check)
        if runner.run(["load"], functools.partial(self._load, mesh, dtype)):
            self._check_loaded(runner, Metrics(world.device, self._announce))
        else:
            runner.skip(["sync", "engine", "resume", "update time"], "the models did not load")

    def _check_loaded(self, runner: Runner, metrics: Metrics) -> None:
        actor = self._models["actor"]
        handoff, engines = self._start_engines(runner, metrics)
        if engines:
            sync = SyncCheck(self._scenario, self._inputs, actor, handoff, engines, self._probes)
            runner.run(sync.names, sync)

        trained = [model for model in reversed(self._models.values()) if model.optimizer]
        resume = ResumeCheck(self._request.config, self._config, self._inputs, trained, handoff, self._shortage)
        runner.run(["resume"], resume)

        timing = Timing(self._scenario, actor, handoff, metrics, self._probes)
        if engines:
            runner.run(["generation time"], functools.partial(timing.generation, engines, self._inputs))
        for model in reversed(trained):  # the critic first, as in a step
            name = "update time" if model is actor else f"{model.name} time"
            if isinstance(model.optimizer, HostOptimizer) and any(
                model.mesh.world.gather(not model.optimizer.has_state)
            ):
                runner.skip([name], "the optimizer's state did not come back from the checkpoint")
            else:
                runner.run([name], functools.partial(timing.update, name, model))
        if engines:
            runner.run(["sync time"], functools.partial(timing.sync, engines))

    def _load(self, mesh: Mesh, dtype: torch.dtype) -> Iterator[Finding]:
        began = time.perf_counter()
        self._models = self._load_models(mesh, dtype, job.moves_memory(mesh.device))
        seconds = time.perf_counter() - began
        yield judged("load", f"the {', the '.join(reversed(self._models))}, in {seconds:.3g} s", None, seconds=seconds)

    def _start_engines(self, runner: Runner, metrics: Metrics) -> tuple[Handoff, Engines | None]:
        """If they do not start, the trainer's checks go on without them."""
        actor = self._models["actor"]
        staged = job.moves_memory(actor.mesh.device)
        reason = "a replay has no engine" if self._config.replays else "SFT has no engine"
        handoff, fleet = self._open_handoff(self._models, self._inference, metrics, staged)
        if fleet:
            engines = self._engines(fleet, handoff, actor)
            if runner.run(["engine start"], functools.partial(self._wait_for, engines)):
                return handoff, engines
            if self._inference:
                self._inference.engine.close()
            reason = "the engine did not start"
        runner.skip(["sync", "engine"], reason)
        return Handoff(self._models, None, metrics, self._config.rollout, staged), None

    def _engines(self, fleet: Fleet, handoff: Handoff, actor: Model) -> Engines:
        if self._links:
            return SeparateEngines(fleet, handoff, actor, self._links)
        assert self._inference
        return SharedEngines(fleet, handoff, actor, self._inference, self._audit)

    def _wait_for(self, engines: Engines) -> Iterator[Finding]:
        engines.start()
        place = f", on {self._config.rollout_ranks} rank(s) of their own" if self._links else ""
        yield judged("engine start", f"{engines.count} x {self._inputs.backend}{place}", None, engines=engines.count)

    @contextlib.contextmanager
    def _dismissing(self) -> Iterator[None]:
        """Ends the ranks that only generate. After an error, they see their link close."""
        if not self._links:
            yield
            return
        with contextlib.closing(self._links) as links:
            try:
                yield
            except Terminated as leaving:
                links.dismiss(int(leaving.code or 0))
                raise
            links.dismiss(0)
