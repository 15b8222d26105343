"""Tells a run that learns from one that has stopped learning for a mechanical reason."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import torch

from rlmega.errors import SharedError
from rlmega.megatron.model import WeightSize

PATIENCE = 3  # skipped updates in a row, or steps in a row that end with ruined weights
WEIGHT_LIMIT = 1e4  # far larger weights overflow a norm, and then give finite outputs that mean nothing
GROWTH_LIMIT = 5  # of the weights' norm in one step. An update that large has written over the model.
FIT_MARGIN = 2  # in a token's mean -log p, over its usual value
# The mean log-prob gap between trainer and engine at temperature 1. Rounding gives about 1e-5 and 0.03.
GAP_LIMIT = {torch.float32: 0.02, torch.bfloat16: 0.5}


@dataclass
class _Model:
    skipped: int = 0  # updates in a row
    stalled: bool = False  # every update of its latest step was skipped
    unfit: bool = False  # its weights give no usable gradient even under the plainest loss
    size: WeightSize | None = None  # after its latest step
    sound_norm: float = math.inf  # of the latest weights that were in range
    steps_out_of_range: int = 0


@dataclass
class _Fit:
    """The actor's mean -log p on the tokens of a step's first update."""

    usual: float | None = None  # a moving average over the steps that were not worse
    latest: float = 0.0
    steps_lost: int = 0  # in a row, in which it had doubled too, and was worse than a uniform guess

    @property
    def is_worse(self) -> bool:
        return self.usual is not None and self.latest > self.usual + FIT_MARGIN


class Health:
    """It is told the same numbers on every rank, so all ranks decide alike."""

    def __init__(self, usual_nll: float | None = None) -> None:
        """`usual_nll` is a resumed run's."""
        self._fit = _Fit(usual_nll)
        self._models: dict[str, _Model] = defaultdict(_Model)
        self._first_norms: dict[str, float] = {}  # of this step's first update, by role

    def note_update(self, role: str, grad_norm: float, plain_norm: Callable[[], float]) -> None:
        """`plain_norm` takes the gradient again without the run's loss, which tells bad weights from a bad loss."""
        model = self._models[role]
        if role not in self._first_norms:
            self._first_norms[role] = grad_norm
            model.stalled = True
        skipped = not math.isfinite(grad_norm)
        if skipped or (model.unfit and grad_norm == 0):  # a gradient of zero proves nothing
            model.unfit = not _usable(plain_norm())
        else:
            model.unfit = False
        if skipped or model.unfit:
            model.skipped += 1
            return
        model.stalled = False
        if grad_norm:
            model.skipped = 0

    @property
    def usual_nll(self) -> float | None:
        return self._fit.usual

    def note_start(self, role: str, size: WeightSize) -> None:
        self._models[role].sound_norm = size.norm

    def note_weights(self, role: str, size: WeightSize) -> None:
        """After a step's updates."""
        model = self._models[role]
        model.size = size
        if size.largest <= WEIGHT_LIMIT and size.norm <= GROWTH_LIMIT * model.sound_norm:
            model.sound_norm = size.norm
            model.steps_out_of_range = 0
        else:
            model.steps_out_of_range += 1

    def note_fit(self, nll: float, uniform: float) -> None:
        """Once a step. `uniform` is what a guess would give."""
        fit = self._fit
        if not math.isfinite(nll):  # the gradient tells of that
            return
        fit.usual = nll if fit.usual is None else fit.usual
        fit.latest = nll
        fit.steps_lost = fit.steps_lost + 1 if nll > max(2 * fit.usual + FIT_MARGIN, uniform) else 0
        if not fit.is_worse:
            fit.usual += (nll - fit.usual) / 10

    def end_step(self) -> bool:
        """Whether the weights that the step began with have proved healthy."""
        norms = self._first_norms
        self._first_norms = {}
        sound = all(self._began_in_range(role) and _usable(norm) for role, norm in norms.items())
        return bool(norms) and sound and not self._fit.is_worse

    @property
    def suspect(self) -> bool:
        """Whether the weights may be ruined, so that no run should resume from them."""
        ruined = any(model.unfit or model.steps_out_of_range for model in self._models.values())
        return ruined or self._fit.steps_lost > 0

    def failure(self, final: bool = False) -> str | None:
        """Why the run must stop. With `final` there is no later step in which it could recover."""
        for role, model in self._models.items():
            lasting = max(model.skipped, model.steps_out_of_range) >= PATIENCE
            if lasting or (final and (model.stalled or model.unfit or model.steps_out_of_range)):
                return _describe(role, model)
        if self._fit.steps_lost >= (1 if final else PATIENCE):
            return (
                f"The actor has diverged: a token's mean -log p has gone from {self._fit.usual:.3g} to "
                f"{self._fit.latest:.3g}, which is worse than a uniform guess. Lower actor.lr."
            )
        return None

    def _began_in_range(self, role: str) -> bool:
        return self._models[role].steps_out_of_range <= 1


def check_gap(gap: float, step: int, dtype: torch.dtype, temperature: float) -> None:
    """Raises if the engine drew from another policy than the trainer's."""
    limit = GAP_LIMIT[dtype] / min(temperature, 1.0)
    if gap > limit:
        raise SharedError(
            f"In step {step}, the engine disagrees with the trainer: the log-probs of its samples differ by {gap:.3g} "
            f"on average, and rounding explains at most {limit:.3g}. Training on them would be wrong. Either the "
            "weight sync has failed (check rollout.sglang.args and the SGLang version), or the model has diverged "
            "(lower actor.lr)."
        )


def _usable(grad_norm: float) -> bool:
    return 0 < grad_norm < math.inf


def _describe(role: str, model: _Model) -> str:
    sentences = []
    if model.skipped:
        which = f"{model.skipped} {role} updates in a row were" if model.skipped > 1 else f"The last {role} update was"
        sentences.append(f"{which} skipped: the gradient was not finite.")
    if model.size and model.steps_out_of_range:
        growth = model.size.norm / model.sound_norm
        size = f"have grown {growth:.3g}-fold" if math.isfinite(growth) else "have overflowed"
        sentences.append(f"The {role} has diverged: its weights {size}. Lower {role}.lr.")
    elif model.unfit:
        sentences.append(f"The {role} has diverged: its weights give no usable gradient. Lower {role}.lr.")
    else:
        sentences.append("The weights are sound, so check the rewards, algorithm.advantage and algorithm.loss.")
    return " ".join(sentences)
