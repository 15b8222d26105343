"""The estimate against what real engines hold on CPU ranks, in bf16, and against transformers' own counts."""

import random
import weakref
from collections import Counter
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
from rlmega.config import Config, load_config
from rlmega.config.lora import LoraConfig
from rlmega.config.schema import ParallelConfig
from rlmega.kernels.attention import repeat_rows
from rlmega.models.source import ModelSource
from rlmega.plan import parameters
from rlmega.plan.activations import Activations
from rlmega.plan.engines import engine_memory
from rlmega.plan.model import ModelPlan
from rlmega.plan.phases import Estimate
from rlmega.plan.scenario import GIB, Cluster, Scenario, open_scenario
from rlmega.trainer.handoff import fits_unmoved

PROMPT, RESPONSE, GROUP = 64, 48, 4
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
        model(torch.ones(1, 1, dtype=torch.long), past_key_values=(cache := DynamicCache()))
        job = Scenario(
            Config(), Cluster(1, 1, GIB), Work(1, 1, 1, 1, 2), "embedded", ModelSource(str(models[name])).family
        )
        assert engine_memory(job).token == sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers)


@pytest.mark.parametrize("card_gib", [40, 80, 120, 160, 240, 400])
def test_the_estimate_predicts_whether_the_handoff_lets_the_trainer_stay(card_gib):
    """The handoff decides from what a staged step has measured, which here is the estimate of one."""
    config = load_config("gsm8k_grpo_qwen25_05b", [f"model.path={SHAPES / 'Qwen2-7B'}", "rollout.memory_fraction=0.2"])
    estimate = Estimate(open_scenario(config, "ppo", Cluster(8, 8, card_gib * GIB)))
    actor, reference = (estimate.models[name].states[0] for name in ("actor", "reference"))
    moved = {"actor": actor.weights, "optimizer": actor.gradients + actor.optimizer, "reference": reference.weights}
    measured = {f"memory/{name}_gib": phase.total / GIB for name, phase in estimate.needs.items()}
    stays = fits_unmoved(moved, measured, estimate.needs["wake"].total, card_gib * GIB)
    assert estimate.stays == stays == (card_gib >= 160)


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
    ("qwen2_moe", "actor", {"lora": LoraConfig(rank=4)}),
    ("deepseek_v3", "actor", {}),
    ("qwen2", "actor", {"recompute": True}),
    ("qwen2", "actor", full("uniform", 2)),
    ("qwen2", "actor", full("block", 2)),
    ("qwen2", "actor", selective("core_attn", "mlp")),
    ("qwen3", "actor", selective("core_attn")),
    ("deepseek_v3", "actor", selective("core_attn", "moe")),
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
    parallel, jobs = ParallelConfig(**layout), []
    for name, kind, settings in cases:
        config = Config(parallel=parallel)
        budget = BUNDLE if settings.get("share_prompts", True) else 2 * (PROMPT + RESPONSE)
        setattr(config, kind, replace(getattr(config, kind), tokens_per_microbatch=budget // parallel.cp, **settings))
        family = ModelSource(str(models[name])).family
        work = Work(4 if parallel.pp > 1 else ranks, GROUP, PROMPT, RESPONSE, PROMPT + RESPONSE)
        jobs.append(Scenario(config, Cluster(ranks, ranks, GIB), work, "replay", family, family))
    runs = [(models[name], kind, job.config, job.work) for (name, kind, _), job in zip(cases, jobs, strict=True)]
    measured, wrong = on_ranks(ranks, _measure, runs), []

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


class Keeps(torch.autograd.Function):
    """Stands in for a GPU kernel: gives `result`, and keeps `kept` as that kernel does."""

    @staticmethod
    def forward(ctx, result, kept, *inputs):
        output = result()
        ctx.shapes = [(tensor.shape, tensor.dtype) for tensor in inputs]
        ctx.save_for_backward(*kept(output))
        return output

    @staticmethod
    def backward(ctx, _):
        return None, None, *(torch.zeros(shape, dtype=dtype) for shape, dtype in ctx.shapes)


def _gpu_kernels():
    """What kernels/pointwise_triton.py, torch's fused RMSNorm and its varlen attention save."""
    from rlmega.kernels import pointwise
    from rlmega.megatron import experts, latent, layers, tower

    def swiglu(both):
        return Keeps.apply(lambda: pointwise.swiglu(both), lambda _: [both], both)

    def rotate(heads, cos, sin):
        return Keeps.apply(lambda: pointwise.rotate(heads, cos, sin), lambda _: [], heads)

    def rms_norm(hidden, shape, weight, eps):
        scales = torch.empty(hidden.shape[:-1])
        return Keeps.apply(
            lambda: torch.rms_norm(hidden, shape, weight, eps), lambda _: [hidden, scales], hidden, weight
        )

    def attention(query, key, value, runs, scale):
        if runs.key_index is not None:
            key, value = repeat_rows(key, runs.key_index), repeat_rows(value, runs.key_index)
        if (size := value.shape[-1]) != query.shape[-1]:
            query, key, value = (F.pad(x, (0, query.shape[-1] - x.shape[-1])) for x in (query, key, value))
        inputs = query, key, value
        out = Keeps.apply(query.contiguous().clone, lambda out: [*inputs, out, torch.empty(out.shape[:2])], *inputs)
        return out[..., :size]

    def windows(_, *heads, **options):
        inputs = (tensor[0].transpose(0, 1).contiguous() for tensor in heads)
        return attention(*inputs, mock.Mock(key_index=None), None), None

    patch(tower, "_attend", windows)
    patch(layers, "swiglu", swiglu)
    patch(experts, "swiglu", swiglu)
    patch(layers, "rotate", rotate)
    patch(latent, "rotate", rotate)
    patch(layers, "packed_attention", attention)
    patch(F, "rms_norm", rms_norm)


class Ledger:
    """The most bytes that autograd holds at one time, leaving out the weights."""

    class Entry:
        def __init__(self, tensor):
            self.tensor = tensor

    def __init__(self, weights):
        self.weights, self.live, self.peak = {weight.untyped_storage().data_ptr() for weight in weights}, Counter(), 0

    def pack(self, tensor):
        entry, storage = self.Entry(tensor.detach()), tensor.untyped_storage()
        if storage.data_ptr() not in self.weights:
            self.live[key := (storage.data_ptr(), storage.nbytes())] += 1
            weakref.finalize(entry, self.live.subtract, [key])
            self.peak = max(self.peak, sum(size for _, size in +self.live))
        return entry


def _measure(placement, runs):
    from megatron.core import parallel_state

    from rlmega.distributed.world import join_world
    from rlmega.megatron.mesh import Mesh
    from rlmega.megatron.model import Model

    def size(tensors):
        return sum({t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors if t.dim()}.values())

    mesh, results = Mesh(join_world(placement, torch.device("cpu")), runs[0][2].parallel, seed=0), []
    _gpu_kernels()
    # Megatron reads and writes attributes of a saved weight, which the ledger's hooks drop.
    torch.Tensor.grad_added_to_main_grad = False
    torch.Tensor.zero_out_wgrad = True
    for folder, kind, config, work in runs:
        rng, samples, role = random.Random(0), [], getattr(config, kind)
        engine = Model(
            kind,
            ModelSource(str(folder)),
            role,
            mesh,
            torch.bfloat16,
            head="values" if kind == "critic" else "logprobs",
        )
        for group in range(work.prompts):
            prompt, images = rng.choices(range(1000), k=PROMPT), ()
            if engine.source.family.tower:
                prompt = [seeing.START, *[seeing.PAD] * (PROMPT - 2), seeing.STOP]
                images = (Image(seeing.encoded(seeing.noise(rng, 2 * 28, 31 * 28)), start=1, rows=2, columns=31),)
            # A response's last token is not fed.
            responses = [rng.choices(range(1000), k=RESPONSE + 1) for _ in range(GROUP)]
            samples += [Sample(group, prompt, response, 0.0, images=images) for response in responses]
        plan = plan_updates([s.summary() for s in samples], 1, mesh.replicas, engine.source.family.flops(), True)
        batch, weights = Batch(samples, plan, mesh.replica), [p for chunk in engine.chunks for p in chunk.parameters()]
        ledger = Ledger(weights)
        with torch.autograd.graph.saved_tensors_hooks(ledger.pack, lambda entry: entry.tensor):
            engine.update(batch, batch.updates[0], lambda outputs, slots: outputs.main.sum(), lr=0.0)
        sizes = {"weights": sum(weight.nbytes for weight in weights), "kept": ledger.peak}
        sizes |= {"gradients": size(engine.optimizer.gradients()), "optimizer": size(engine.optimizer.state())}
        results.append((parallel_state.get_pipeline_model_parallel_rank(), sizes))
    return results
