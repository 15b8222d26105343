"""Tells a run that learns from one that has stopped learning for a mechanical reason."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import torch

from rlmega.errors import SharedError

PATIENCE = 3  # skipped updates in a row, or steps in a row that end with ruined weights
WEIGHT_LIMIT = 1e4  # far larger weights overflow a norm, and then give finite outputs that mean nothing
# The mean log-prob gap between trainer and engine at temperature 1. Rounding gives about 1e-5 and 0.03.
GAP_LIMIT = {torch.float32: 0.02, torch.bfloat16: 0.5}


@dataclass
class _Model:
    skipped: int = 0  # updates in a row
    stalled: bool = False  # every update of its latest step was skipped
    unfit: bool = False  # its weights give no usable gradient even under the plainest loss
    largest: float = 0.0  # of its weights' magnitudes
    steps_out_of_range: int = 0


class Health:
    """It is told the same numbers on every rank, so all ranks decide alike."""

    def __init__(self) -> None:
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

    def note_weights(self, role: str, largest: float) -> None:
        """Takes the largest magnitude after a step's updates."""
        model = self._models[role]
        model.largest = largest
        model.steps_out_of_range = 0 if largest <= WEIGHT_LIMIT else model.steps_out_of_range + 1

    def end_step(self) -> bool:
        """Whether the weights that the step began with have proved healthy."""
        norms = self._first_norms
        self._first_norms = {}
        sound = all(self._began_in_range(role) and _usable(norm) for role, norm in norms.items())
        return bool(norms) and sound

    @property
    def suspect(self) -> bool:
        """Whether the weights may be ruined, so that no run should resume from them."""
        return any(model.unfit or model.steps_out_of_range for model in self._models.values())

    def failure(self, final: bool = False) -> str | None:
        """Why the run must stop. With `final` there is no later step in which it could recover."""
        for role, model in self._models.items():
            lasting = max(model.skipped, model.steps_out_of_range) >= PATIENCE
            if lasting or (final and (model.stalled or model.unfit or model.steps_out_of_range)):
                return _describe(role, model)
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
    if model.steps_out_of_range:
        size = f"have grown to {model.largest:.3g}" if math.isfinite(model.largest) else "are not finite"
        sentences.append(f"The {role} has diverged: its weights {size}. Lower {role}.lr.")
    elif model.unfit:
        sentences.append(f"The {role} has diverged: its weights give no usable gradient. Lower {role}.lr.")
    else:
        sentences.append("The weights are sound, so check the rewards, algorithm.advantage and algorithm.loss.")
    return " ".join(sentences)
