"""The estimate against what real models hold on CPU ranks, in bf16, and against transformers' own counts."""

import random
import weakref
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import seeing
import torch
import torch.nn.functional as F
from faults import patch
from ranks import on_ranks
from tiny import FAMILIES, write_model
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, DynamicCache

from rlmega.batch.balance import plan_updates
from rlmega.batch.batch import Batch
from rlmega.batch.sample import Image, Sample
from rlmega.batch.work import Work
from rlmega.config import Config
from rlmega.config.load import load_config
from rlmega.config.lora import LoraConfig
from rlmega.config.schema import ParallelConfig
from rlmega.models.source import ModelSource
from rlmega.plan import parameters
from rlmega.plan.activations import Activations
from rlmega.plan.engines import engine_memory
from rlmega.plan.model import ModelPlan
from rlmega.plan.phases import Estimate
from rlmega.plan.scenario import GIB, Cluster, Scenario, open_scenario
from rlmega.trainer.staying import fits_unmoved

PROMPT = 64
RESPONSE = 48
GROUP = 4
BUNDLE = PROMPT + GROUP * RESPONSE
SHAPES = Path(__file__).parents[2] / "docs/shapes"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("families")
    text = {name: write_model(folder / name, name, **settings) for name, settings in FAMILIES.items()}
    return text | {name: seeing.write_model(folder / name, name) for name in seeing.TOWERS}


def test_parameters_and_the_cache_are_those_of_transformers(models):
    for folder in (*models.values(), *SHAPES.iterdir()):
        family = ModelSource(str(folder)).family
        with torch.device("meta"):
            kind = AutoModelForImageTextToText if family.tower else AutoModelForCausalLM
            model = kind.from_config(AutoConfig.from_pretrained(folder))
        assert parameters.total(family) == sum(parameter.numel() for parameter in model.parameters()), folder
    for name in ("qwen3", "deepseek_v3"):
        model = AutoModelForCausalLM.from_pretrained(models[name], dtype=torch.bfloat16)
        cache = DynamicCache()
        model(torch.ones(1, 1, dtype=torch.long), past_key_values=cache)
        job = Scenario(
            Config(), Cluster(1, 1, GIB), Work(1, 1, 1, 1, 2), "embedded", ModelSource(str(models[name])).family
        )
        assert engine_memory(job).token == sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers)


@pytest.mark.parametrize("card_gib", [40, 80, 120, 160, 180, 240, 400])
def test_the_estimate_predicts_whether_the_handoff_lets_the_trainer_stay(card_gib):
    """The handoff decides from what a staged step has measured, which here is the estimate of one."""
    config = load_config("gsm8k_grpo_qwen25_05b", [f"model.path={SHAPES / 'Qwen2-7B'}", "rollout.memory_fraction=0.2"])
    estimate = Estimate(open_scenario(config, "ppo", Cluster(8, 8, card_gib * GIB)))
    actor, reference = (estimate.models[name].states[0] for name in ("actor", "reference"))
    moved = {"actor": actor.weights, "optimizer": actor.gradients + actor.optimizer, "reference": reference.weights}
    measured = {f"memory/{name}_gib": phase.total / GIB for name, phase in estimate.needs.items()}
    stays = fits_unmoved(moved, measured, estimate.needs["wake"].total, card_gib * GIB)
    assert estimate.stays == stays == (card_gib >= 180)  # with all models there, the update needs 147 GiB


def selective(*modules):
    return {"transformer_overrides": {"recompute_granularity": "selective", "recompute_modules": list(modules)}}


def full(method, layers):
    return {"recompute": True, "transformer_overrides": {"recompute_method": method, "recompute_num_layers": layers}}


ALONE = [
    ("qwen2", "actor", {}),
    ("qwen2", "critic", {}),
    ("llama", "actor", {"share_prompts": False}),
    ("qwen3", "actor", {}),
    ("qwen2", "actor", {"lora": LoraConfig(rank=4)}),
    ("qwen2", "critic", {"lora": LoraConfig(rank=4, targets=["q_proj", "v_proj"], exclude=["layers.0.*"])}),
    ("qwen2_moe", "actor", {}),
    ("qwen2_moe", "actor", {"lora": LoraConfig(rank=4, exclude=["experts.*"])}),
    ("qwen2_moe", "actor", {"lora": LoraConfig(rank=8)}),
    ("deepseek_v3", "actor", {}),
    ("qwen2", "actor", {"recompute": True}),
    ("qwen2", "actor", full("uniform", 2)),
    ("qwen2", "actor", full("block", 2)),
    ("qwen2", "actor", selective("core_attn", "mlp")),
    ("qwen3", "actor", selective("core_attn")),
    ("deepseek_v3", "actor", selective("core_attn", "moe")),
    ("gemma3_text", "actor", {}),
    ("olmo3", "actor", {}),
    ("glm4_moe", "actor", {}),
    ("qwen2_vl", "actor", {}),
    ("qwen2_5_vl", "actor", {}),
    ("qwen2_5_vl", "actor", {"freeze_vision_tower": True}),
    ("qwen2_5_vl", "actor", {"recompute": True}),
    ("qwen2_vl", "actor", {"lora": LoraConfig(rank=4)}),
]
LAYOUTS = [
    (1, {}, ALONE),
    (2, {"tp": 2}, [("qwen3", "actor", {}), ("deepseek_v3", "actor", {}), ALONE[4]]),
    (4, {"pp": 2, "cp": 2}, [("llama", "actor", {}), ("qwen2", "critic", {})]),
    (2, {"pp": 2, "vpp": 2}, [("qwen2", "actor", {})]),
    (4, {"tp": 2, "ep": 2, "etp": 1}, [("qwen3_moe", "actor", {})]),
]


@pytest.mark.parametrize(("ranks", "layout", "cases"), LAYOUTS, ids=[str(layout) for _, layout, _ in LAYOUTS])
def test_an_update_holds_what_is_estimated(models, ranks, layout, cases):
    parallel = ParallelConfig(**layout)
    jobs = []
    for name, kind, settings in cases:
        config = Config(parallel=parallel)
        budget = BUNDLE if settings.get("share_prompts", True) else 2 * (PROMPT + RESPONSE)
        setattr(config, kind, replace(getattr(config, kind), tokens_per_microbatch=budget // parallel.cp, **settings))
        family = ModelSource(str(models[name])).family
        work = Work(4 if parallel.pp > 1 else ranks, GROUP, PROMPT, RESPONSE, PROMPT + RESPONSE)
        jobs.append(Scenario(config, Cluster(ranks, ranks, GIB), work, "replay", family, family))
    runs = [(models[name], kind, job.config, job.work) for (name, kind, _), job in zip(cases, jobs, strict=True)]
    measured = on_ranks(ranks, _measure, runs)
    wrong = []

    for case, job, by_rank in zip(cases, jobs, zip(*measured, strict=True), strict=True):
        model = ModelPlan(job, case[1])
        activations = Activations(model, model.batches(model.role.tokens_per_microbatch))
        for stage, state in enumerate(model.states):
            here = [sizes for at, sizes in by_rank if at == stage]
            # Megatron pads to 128 numbers, and autograd also keeps indices and norms' scales: a tiny model notices.
            for name, estimate, tolerance in (
                ("weights", state.weights, 0.001),
                ("gradients", state.gradients, 0.02),
                ("optimizer", state.optimizer, 0.001),
                ("kept", activations.kept(stage), 0.05),
            ):
                mean = sum(sizes[name] for sizes in here) / len(here)  # experts are not evenly loaded
                if estimate != pytest.approx(mean, rel=tolerance, abs=512):
                    wrong.append(f"{case}, stage {stage}, {name}: estimated {estimate:.0f}, measured {mean:.0f}")
    assert not wrong, "\n".join(wrong)


def _take_the_gpus_paths():
    """Only the kernels' arithmetic is left out. What is kept for the backward pass is decided by the real code: our
    GPU branches and autograd functions, and torch's formulas for its fused norm and its varlen attention."""
    from rlmega.kernels import norm_triton, pointwise_triton
    from rlmega.megatron import attention, experts, latent, layers, tower

    def as_on_a_gpu(function):
        def call(*arguments, **options):
            with mock.patch.object(torch.Tensor, "is_cuda", True):
                return function(*arguments, **options)

        return call

    callers = {layers: ["swiglu", "scaled_rms_norm"], attention: ["rotate", "packed_attention"], experts: ["swiglu"]}
    for module, names in (callers | {latent: ["rotate"], tower: ["_attend"]}).items():
        for name in names:
            patch(module, name, as_on_a_gpu(getattr(module, name)))
    patch(F, "rms_norm", lambda *arguments: torch._fused_rms_norm(*arguments)[0])

    patch(pointwise_triton, "_swiglu", defaultdict(lambda: lambda both, upstream, out, *_: out.zero_()))
    patch(pointwise_triton, "_rotate", defaultdict(lambda: lambda heads, cos, sin, out, *_: out.zero_()))

    def no_gradients(hidden, weight, upstream, out, sums, *_, **__):
        out.zero_()
        sums.zero_()

    patch(norm_triton, "_zero_centred_norm", defaultdict(lambda: lambda hidden, weight, out, *_, **__: out.zero_()))
    patch(norm_triton, "_gradients", defaultdict(lambda: no_gradients))

    def zeros(*tensors):
        return tuple(tensor.new_zeros(tensor.shape) for tensor in tensors)

    kernels = {
        "aten::_fused_rms_norm": lambda rows, *_: (*zeros(rows), torch.ones(*rows.shape[:-1], 1)),
        "aten::_fused_rms_norm_backward": lambda _, rows, shape, scales, weight, mask: zeros(
            rows, rows.new_zeros(shape)
        ),
        "torch_attn::_varlen_attn": lambda query, *_: (*zeros(query), torch.zeros(query.shape[1::-1]), torch.zeros(2)),
        "torch_attn::_varlen_attn_backward": lambda _, query, key, value, *rest: zeros(query, key, value),
    }
    for name, kernel in kernels.items():
        torch.library.impl(name, "CPU", kernel)


class Ledger:
    """The most bytes that autograd holds at one time, leaving out the weights."""

    class Entry:
        def __init__(self, tensor):
            self.tensor = tensor

    def __init__(self, weights):
        self.weights = {weight.untyped_storage().data_ptr() for weight in weights}
        self.live = Counter()
        self.peak = 0

    def pack(self, tensor):
        entry = self.Entry(tensor.detach())
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in self.weights:
            key = (storage.data_ptr(), storage.nbytes())
            self.live[key] += 1
            weakref.finalize(entry, self.live.subtract, [key])
            self.peak = max(self.peak, sum(size for _, size in +self.live))
        return entry


def _measure(placement, runs):
    from megatron.core import parallel_state

    from rlmega.distributed.meeting import Meeting
    from rlmega.distributed.world import join_world
    from rlmega.megatron.mesh import Mesh
    from rlmega.megatron.model import Model

    def size(tensors):
        return sum({t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors if t.dim()}.values())

    mesh = Mesh(join_world(Meeting(placement), torch.device("cpu")), runs[0][2].parallel, seed=0)
    results = []
    _take_the_gpus_paths()
    # Megatron reads and writes attributes of a saved weight, which the ledger's hooks drop.
    torch.Tensor.grad_added_to_main_grad = False
    torch.Tensor.zero_out_wgrad = True
    for folder, kind, config, work in runs:
        rng = random.Random(0)
        samples = []
        role = getattr(config, kind)
        model = Model(
            kind,
            ModelSource(str(folder)),
            role,
            mesh,
            torch.bfloat16,
            head="values" if kind == "critic" else "logprobs",
        )
        for group in range(work.prompts):
            prompt = rng.choices(range(1000), k=PROMPT)
            images = ()
            if model.source.family.tower:
                prompt = [seeing.START, *[seeing.PAD] * (PROMPT - 2), seeing.STOP]
                images = (Image(seeing.encoded(seeing.noise(rng, 2 * 28, 31 * 28)), start=1, rows=2, columns=31),)
            # A response's last token is not fed.
            responses = [rng.choices(range(1000), k=RESPONSE + 1) for _ in range(GROUP)]
            samples += [Sample(group, prompt, response, 0.0, images=images) for response in responses]
        plan = plan_updates([s.summary() for s in samples], 1, mesh.replicas, model.source.family.flops(), True)
        batch = Batch(samples, plan, mesh.replica)
        weights = [p for chunk in model.chunks for p in chunk.parameters()]
        ledger = Ledger(weights)
        with torch.autograd.graph.saved_tensors_hooks(ledger.pack, lambda entry: entry.tensor):
            model.update(batch, batch.updates[0], lambda outputs, slots: outputs.main.sum(), lr=0.0)
        sizes = {"weights": sum(weight.nbytes for weight in weights), "kept": ledger.peak}
        sizes |= {"gradients": size(model.optimizer.gradients()), "optimizer": size(model.optimizer.state())}
        results.append((parallel_state.get_pipeline_model_parallel_rank(), sizes))
    return results
