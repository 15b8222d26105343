"""The yardstick: transformers in one process, one sample at a time, with no packing and none of rlmega's kernels."""

import io
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import PIL.Image
import torch
import torch.nn.functional as F
from torch import Tensor

from rlmega.batch.outputs import Outputs
from rlmega.batch.sample import Sample
from rlmega.config.schema import RoleConfig
from rlmega.inference.embedded_routes import RouteRecorder
from rlmega.inference.views import checkpoint_views
from rlmega.models.bridge import TOWER
from rlmega.models.empty import empty_model
from rlmega.models.pairs import DOWN, UP
from rlmega.models.source import ModelSource
from rlmega.verify.rounding import flip_bit

_FP32 = re.compile(r".*e_score_correction_bias")  # in every run


@dataclass
class Problem:
    """What the layout and transformers both compute: the outputs, and the gradient of `loss` summed over all tokens."""

    samples: Sequence[Sample]
    advantages: Sequence[Tensor]  # each sample's, one a response token
    temperature: float
    entropy_coef: float

    def loss(self, outputs: Outputs, advantages: Tensor) -> Tensor:
        gain = advantages * outputs.main
        if self.entropy_coef and "entropy" in outputs.tensors:
            gain = gain + self.entropy_coef * outputs.entropy
        return -gain.sum()


@dataclass
class PlainWeights:
    """The weights that the layout ran with."""

    source: ModelSource
    dtype: torch.dtype
    role: RoleConfig
    added: dict[str, Tensor]  # adapters under PEFT's names, and a value head as `score`

    @property
    def projections(self) -> list[str]:
        return [name.removesuffix(DOWN) for name in self.added if name.endswith(DOWN)]


class PlainModel:
    """It computes in `dtype`, from weights that were first rounded as the job's are."""

    def __init__(self, weights: PlainWeights, dtype: torch.dtype, device: torch.device) -> None:
        source = weights.source
        family = source.family
        self._weights = weights
        self._device = device
        self._model = empty_model(source, dtype, device, attn_implementation="eager")
        # transformers withholds that row's gradient. rlmega pads nothing, and the token may also be a real one.
        self._model.get_input_embeddings().padding_idx = None
        _use_torch_kernels(self._model)
        self._added = {name: tensor.to(device, torch.float32, copy=True) for name, tensor in weights.added.items()}
        self._head = {name: self._added[name].requires_grad_() for name in self._added if name.startswith("score.")}
        self._load()
        self._recorder = RouteRecorder(self._model, family.routing) if family.routing else None
        self.routes: list[np.ndarray | None] = []  # of each sample that has run

    def flip_last_bits(self) -> None:
        flip_bit(self._model.parameters())

    def solve(self, problem: Problem) -> list[Tensor]:
        """Each sample's log-probs or values. The gradient is then ready."""
        found = []
        for sample, advantages in zip(problem.samples, problem.advantages, strict=True):
            outputs = self._forward(sample, problem.temperature)
            problem.loss(outputs, advantages.to(self._device)).backward()
            found.append(outputs.main.detach().cpu())
            self.routes.append(self._recorder.latest(1)[0] if self._recorder else None)
        return found

    def gradient(self) -> Iterator[tuple[str, Tensor]]:
        """Of all that trains, on the host. The model is of no use afterwards."""
        for parameter in self._model.parameters():
            parameter.data = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        views = checkpoint_views(self._model, self._weights.source.family)
        trained = self._of_adapters(views) if self._weights.projections else self._of_weights(views)
        for name, tensor in (*trained, *((name, tensor.grad) for name, tensor in self._head.items())):
            assert tensor is not None
            yield name, tensor.to("cpu", torch.float32, copy=True)

    def _of_weights(self, gradient: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in gradient.items():
            is_frozen = _FP32.fullmatch(name) or (name.startswith(TOWER) and self._weights.role.freeze_vision_tower)
            if not is_frozen and not self._is_unused(name):
                yield name, tensor

    def _of_adapters(self, gradient: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
        """By the chain rule, from the gradient of the matrix that holds the pair's product."""
        for projection in self._weights.projections:
            merged = self._scale * gradient[f"{projection}.weight"].float()
            yield projection + DOWN, self._added[projection + UP].T @ merged
            yield projection + UP, merged @ self._added[projection + DOWN].T

    @property
    def _scale(self) -> float:
        lora = self._weights.role.lora
        return lora.alpha / lora.rank

    def _is_unused(self, name: str) -> bool:
        return bool(self._head) and name == "lm_head.weight"

    def _load(self) -> None:
        source = self._weights.source
        for name, view in checkpoint_views(self._model, source.family).items():
            if self._is_unused(name):
                continue
            rounded = torch.float32 if _FP32.fullmatch(name) else self._weights.dtype
            weight = source.read(name).to(self._device, rounded).float()
            projection = name.removesuffix(".weight")
            if projection + DOWN in self._added:
                weight = weight + self._scale * self._added[projection + UP] @ self._added[projection + DOWN]
            view.copy_(weight)

    def _forward(self, sample: Sample, temperature: float) -> Outputs:
        inputs = self._inputs(sample)
        first = len(sample.prompt_ids) - 1
        if self._head:
            hidden = self._model.model(**inputs, use_cache=False).last_hidden_state[0, first:].float()
            return Outputs({"values": F.linear(hidden, self._head["score.weight"], self._head["score.bias"])[:, 0]})
        logits = self._model(**inputs, use_cache=False).logits[0, first:].float()
        policy = torch.distributions.Categorical(logits=logits / temperature, validate_args=False)
        logprobs = policy.log_prob(torch.tensor(sample.response_ids, device=self._device))
        if sample.sampling_sets:
            outside = torch.ones_like(logits, dtype=torch.bool)
            for row, ids in zip(outside, sample.sampling_sets.tolist(), strict=True):
                row[ids] = False
            logprobs = logprobs - policy.logits.masked_fill(outside, -torch.inf).logsumexp(1)
        return Outputs({"logprobs": logprobs, "entropy": policy.entropy()})

    def _inputs(self, sample: Sample) -> dict[str, Any]:
        """transformers finds the images' places and positions for itself."""
        source = self._weights.source
        ids = torch.tensor([sample.prompt_ids + sample.response_ids[:-1]], device=self._device)
        if not (sample.images and source.family.tower):
            return {"input_ids": ids}
        pictures = [PIL.Image.open(io.BytesIO(image.png)) for image in sample.images]
        pixels = source.image_processor(pictures, do_resize=False, return_tensors="pt").to(self._device)
        return {"input_ids": ids, "mm_token_type_ids": (ids == source.family.tower.marks[1]).int(), **pixels}


def _use_torch_kernels(model: torch.nn.Module) -> None:
    """Where fla is installed, transformers' delta nets would take the very kernels that are to be checked."""
    net: Any
    for net in [module for module in model.modules() if hasattr(module, "chunk_gated_delta_rule")]:
        modeling = sys.modules[type(net).__module__]
        net.chunk_gated_delta_rule = modeling.torch_chunk_gated_delta_rule
        net.causal_conv1d_fn = None
        norm = getattr(modeling, type(net).__name__.replace("GatedDeltaNet", "RMSNormGated"))
        net.norm = norm(net.head_v_dim, eps=net.layer_norm_epsilon).to(net.out_proj.weight)
