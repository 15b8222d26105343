"""The faults that `rlmega verify` must find. Each function plants one in the rank that calls it."""

import copy
import importlib
from dataclasses import replace

import torch
from faults import patch

NORM = "model.layers.2.post_attention_layernorm.weight"
EXPERT = "model.layers.3.mlp.experts.1.up_proj.weight"
SWAPPED = "model.layers.1.self_attn.k_proj.weight", "model.layers.1.self_attn.v_proj.weight"


def _alter_sync(method, alter):
    """`send` checks that every tensor comes, and `_send` takes them on from there."""
    from rlmega.inference import sync

    for owner in [sync.WeightSync] if method == "send" else [sync.InProcessSync, sync.IpcSync]:

        def altered(self, tensors, *more, original=getattr(owner, method)):  # noqa: B008
            original(self, alter(tensors), *more)

        patch(owner, method, altered)


def _without(name):
    return lambda tensors: (pair for pair in tensors if pair[0] != name)


def leave_out_a_norm():
    _alter_sync("send", _without(NORM))


def drop_a_norm_silently():
    _alter_sync("_send", _without(NORM))


def drop_an_expert_silently():
    _alter_sync("_send", _without(EXPERT))


def drop_an_expert_and_an_adapter_silently(once):
    """Once that file exists."""
    names = EXPERT, "model.layers.0.self_attn.k_proj.lora_B.weight"
    _alter_sync("_send", lambda tensors: (pair for pair in tensors if not (pair[0] in names and once.exists())))


def swap_two_tensors():
    other = dict(zip(SWAPPED, reversed(SWAPPED), strict=True))
    _alter_sync("_send", lambda tensors: ((other.get(name, name), tensor) for name, tensor in tensors))


def give_the_engine_another_rope_base():
    from rlmega.trainer import backends

    def with_other_base(source):
        source = copy.copy(source)
        source.hf = copy.deepcopy(source.hf)
        source.family = type(source.family)(source.hf)
        source.family.hf.rope_parameters["rope_theta"] *= 10
        return source

    engine = backends.EmbeddedEngine
    patch(backends, "EmbeddedEngine", lambda source, *more: engine(with_other_base(source), *more))


def fail_the_first_request():
    from rlmega.errors import RolloutError
    from rlmega.inference.embedded import EmbeddedEngine

    serve = EmbeddedEngine.serve

    async def fail_once(self):
        patch(EmbeddedEngine, "serve", serve)
        raise RolloutError("the card fell off the bus")

    patch(EmbeddedEngine, "serve", fail_once)


def mirror_the_engines_images():
    from rlmega.inference import embedded

    decode = embedded.decode
    patch(embedded, "decode", lambda image: decode(image)[:, ::-1].copy())


def scale_the_trainers_rope():
    """Its angles are those of other positions, in every pass."""
    from rlmega.megatron.rope import Rotary

    angles = Rotary.__call__
    patch(Rotary, "__call__", lambda self, positions: angles(self, 2 * positions))


def skip_the_tp_reduction():
    """Under sequence parallelism, each rank then keeps the norms' gradient of its own tokens."""
    finalize = importlib.import_module("megatron.core.distributed.finalize_model_grads")
    patch(finalize, "_allreduce_non_tensor_model_parallel_grads", lambda *_, **__: None)


def halve_one_gradient():
    """On every rank alike, and in a tensor too small to show in the norm."""
    from rlmega.megatron import optimizer

    sum_gradients = optimizer._sum_gradients

    def halved(models, *more, **options):
        sum_gradients(models, *more, **options)
        models[-1].module.decoder.final_layernorm.weight.main_grad /= 2

    patch(optimizer, "_sum_gradients", halved)


def lose_a_moment_in_the_save():
    from rlmega.megatron import state

    snapshot = state.snapshot

    def lost(piece):
        is_lost = "exp_avg_sq" in piece.key and "final_layernorm" in piece.key
        return replace(piece, data=torch.zeros_like(piece.data)) if is_lost else piece

    patch(state, "snapshot", lambda *arguments: list(map(lost, snapshot(*arguments))))


def save_no_moments():
    from rlmega.megatron import state

    snapshot = state.snapshot
    patch(state, "snapshot", lambda *arguments: [each for each in snapshot(*arguments) if "exp_avg" not in each.key])


def lose_the_count_of_steps():
    from rlmega.megatron.optimizer import Optimizer

    resume = Optimizer.resume
    patch(Optimizer, "resume", lambda self, updates: resume(self, 0))
