"""Forward and backward passes of rlmega, without Transformer Engine, against a peer on one GPU.

python -m benchmarks.workload FOLDER
python -m benchmarks.update FOLDER [--lengths 1024+512 128+2048] [--peer transformers] [--profile]

The peer is Megatron with TE, or for delta nets, which Megatron cannot pack, transformers with fla-core's kernels.
Both sides get the same samples and the same token budget for a micro-batch, and neither takes an optimizer step.
"""

import argparse
import gc
import importlib
import multiprocessing
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from benchmarks.timing import Timing, print_profile, time_in_turns
from rlmega.batch.balance import plan_updates
from rlmega.batch.batch import Batch
from rlmega.batch.sample import Sample
from rlmega.config.schema import ParallelConfig, RoleConfig
from rlmega.distributed.launch import Placement
from rlmega.distributed.meeting import Meeting
from rlmega.distributed.world import join_world

GROUPS = 4
SAMPLES = 8
_process: dict[str, Any] = {}


@dataclass
class Case:
    model: Path
    prompt: int
    response: int
    profile: bool

    @property
    def length(self) -> int:
        return self.prompt + self.response

    def samples(self) -> list[Sample]:
        torch.manual_seed(0)
        prompts = torch.randint(150000, (GROUPS, self.prompt)).tolist()
        responses = torch.randint(150000, (GROUPS * SAMPLES, self.response)).tolist()
        return [Sample(n // SAMPLES, prompts[n // SAMPLES], ids, 0.0) for n, ids in enumerate(responses)]


def rlmega(case: Case, share_prompts: bool) -> Callable[[], Any]:
    from rlmega.megatron.model import Model
    from rlmega.models.source import ModelSource

    source = ModelSource(str(case.model))
    samples = case.samples()
    role = RoleConfig(tokens_per_microbatch=SAMPLES * case.length, share_prompts=share_prompts, layers="torch")
    actor = Model("actor", source, role, _process["mesh"], torch.bfloat16)
    assert actor.optimizer
    actor.optimizer.step = lambda lr: 0.0  # type: ignore[method-assign]
    plan = plan_updates([sample.summary() for sample in samples], 1, 1, source.family.flops(), share_prompts)
    batch = Batch(samples, plan, replica=0)
    return lambda: actor.update(
        batch, batch.updates[0], lambda outputs, _: -outputs.logprobs.sum() / batch.size, lr=0.0
    )


def megatron(case: Case) -> Callable[[], Any]:
    """TE's layer spec on packed sequences, with its fused RoPE, SwiGLU, cross-entropy and gradient accumulation."""
    from megatron.core import distributed, tensor_parallel
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_with_transformer_engine_spec
    from megatron.core.packed_seq_params import PackedSeqParams
    from megatron.core.transformer import TransformerConfig

    from rlmega.megatron.spec import architecture
    from rlmega.models.source import ModelSource

    family = ModelSource(str(case.model)).family
    settings = architecture(family, ParallelConfig())
    settings |= {"normalization": "RMSNorm", "activation_func": torch.nn.functional.silu}
    settings |= {"hidden_dropout": 0.0, "attention_dropout": 0.0, "add_bias_linear": False}
    switches = ["gated_linear_unit", "bf16", "bias_activation_fusion", "bias_dropout_fusion", "apply_rope_fusion"]
    switches += ["gradient_accumulation_fusion", "cross_entropy_loss_fusion"]
    experts = family.divisible().has_experts
    if experts:
        settings |= {"moe_token_dispatcher_type": "alltoall", "moe_router_pre_softmax": False}
        settings |= {"moe_router_load_balancing_type": "none", "moe_router_dtype": "fp32"}
        switches += ["moe_grouped_gemm", "moe_permute_fusion"]
    config = TransformerConfig(
        **settings, **dict.fromkeys(switches, True), params_dtype=torch.bfloat16, cross_entropy_fusion_impl="te"
    )
    spec = get_gpt_layer_with_transformer_engine_spec(config.num_moe_experts, experts, config.qk_layernorm)
    # TE's linears accumulate without apex. The output layer is Megatron's own, and cannot.
    tensor_parallel.layers._grad_accum_fusion_available = True
    options = {"position_embedding_type": "rope", "share_embeddings_and_output_weights": family.hf.tie_word_embeddings}
    model = GPTModel(config, spec, family.hf.vocab_size, case.length, **options).cuda()
    model.output_layer.gradient_accumulation_fusion = False
    reduction = distributed.DistributedDataParallelConfig(grad_reduce_in_fp32=True)
    wrapped = distributed.DistributedDataParallel(config, reduction, model)

    ids = torch.tensor([sample.prompt_ids + sample.response_ids for sample in case.samples()], device="cuda")
    edges = torch.arange(SAMPLES + 1, dtype=torch.int32, device="cuda") * case.length
    packed = PackedSeqParams("thd", edges, edges, max_seqlen_q=case.length, max_seqlen_kv=case.length)

    def step() -> None:
        wrapped.zero_grad_buffer()
        for batch in ids.view(GROUPS, 1, -1):
            losses = wrapped(batch, None, None, labels=batch.roll(-1), packed_seq_params=packed)
            (losses.view(SAMPLES, -1)[:, case.prompt - 1 : -1].mean() / GROUPS).backward()

    return step


def transformers(case: Case, with_convolution: bool = False) -> Callable[[], Any]:
    """A group is one batch, which needs no padding. The head runs on the responses alone."""
    from transformers import AutoModelForCausalLM
    from transformers.utils.import_utils import is_flash_linear_attention_available

    model = AutoModelForCausalLM.from_pretrained(case.model, dtype=torch.bfloat16).cuda().train()
    if "linear_attention" in getattr(model.config, "layer_types", ()) and not is_flash_linear_attention_available():
        raise RuntimeError("transformers would run the delta nets in plain torch. Install fla-core.")
    for layer in model.modules():
        if with_convolution and hasattr(layer, "causal_conv1d_fn"):
            layer.causal_conv1d_fn = _fla_convolution
    ids = torch.tensor([sample.prompt_ids + sample.response_ids for sample in case.samples()], device="cuda")

    def step() -> None:
        model.zero_grad(set_to_none=False)
        for batch in ids.split(SAMPLES):
            logits = model(batch[:, :-1], use_cache=False, logits_to_keep=case.response).logits
            loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), batch[:, case.prompt :].flatten())
            (loss / GROUPS).backward()

    return step


def _fla_convolution(x: torch.Tensor, weight: torch.Tensor, bias: None, activation: str, **_: Any) -> torch.Tensor:
    """transformers takes torch's, unless the package causal-conv1d has been built. x: [batch, channels, tokens]."""
    convolve = importlib.import_module("fla.modules.causal_conv1d").causal_conv1d
    return convolve(x.mT, weight, bias, activation=activation)[0].mT


PEERS = {"megatron": ("Megatron with TE", megatron), "transformers": ("transformers", transformers)}


def _enter(with_te: bool) -> None:
    """Each side has a process of its own, since Megatron behaves differently once it can import TE."""
    if with_te:
        importlib.import_module("transformer_engine.pytorch")
    else:
        sys.modules["transformer_engine"] = None  # type: ignore[assignment]
    from rlmega.megatron.mesh import Mesh

    _process["mesh"] = Mesh(
        join_world(Meeting(Placement.from_environment()), torch.device("cuda", 0)), ParallelConfig(), 0
    )


def _measure(name: str, build: Callable[..., Callable[[], Any]], case: Case, *options: Any) -> Timing:
    step = build(case, *options)
    timing = time_in_turns({name: step}, rounds=3)[name]
    if case.profile:
        print_profile(name, step)
    del step
    gc.collect()
    torch.cuda.empty_cache()
    return timing


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", type=Path, nargs="+")
    parser.add_argument("--lengths", nargs="+", default=["1024+512", "128+2048"], help="of a prompt and a response")
    parser.add_argument("--peer", choices=PEERS, default="megatron")
    parser.add_argument("--profile", action="store_true", help="also list the kernels that take the time")
    options = parser.parse_args()
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn) as ours, ProcessPoolExecutor(1, spawn) as theirs:
        for started in (ours.submit(_enter, False), theirs.submit(_enter, options.peer == "megatron")):
            started.result()
        peer, build_peer = PEERS[options.peer]
        sides: dict[str, tuple[Any, ...]] = {
            peer: (theirs, build_peer),
            "rlmega": (ours, rlmega, True),
            "rlmega, sharing off": (ours, rlmega, False),
        }
        if options.peer == "transformers":
            sides["transformers, with fla's convolution too"] = (theirs, build_peer, True)
        print("| Model | Tokens | | Sample tokens/s | Ratio | Activations, GiB |\n|---|---|---|---|---|---|")
        for folder, lengths in ((folder, lengths) for folder in options.folders for lengths in options.lengths):
            prompt, response = map(int, lengths.split("+"))
            case = Case(folder / "model", prompt, response, options.profile)
            rates = []
            for name, (process, build, *settings) in sides.items():
                timing = process.submit(_measure, name, build, case, *settings).result()
                rates.append(GROUPS * SAMPLES * case.length / timing.ms * 1e3)
                figures = f"{rates[-1]:,.0f} | {rates[-1] / rates[0]:.2f}x | {timing.mib / 1024:.1f}"
                print(f"| {folder.name} | {lengths} | {name} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
