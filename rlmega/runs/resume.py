"""Decides, before any model loads, whether a run starts, resumes, or must not touch its folder."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rlmega.config import Config
from rlmega.config.checks import require
from rlmega.config.paths import RUN_FILE, read_identity
from rlmega.data.mixing import EarlierMix
from rlmega.errors import InputError
from rlmega.models.checkpoint.manifest import check_files, read_manifest, step_folders
from rlmega.runs.branch import branch_point
from rlmega.runs.folder import read_metrics
from rlmega.runs.identity import CONTENTS, Difference, Identity, differences, identify
from rlmega.runs.inputs import Inputs
from rlmega.runs.retention import yardstick

_LOOPS = {"ppo": "`rlmega ppo`", "sft": "`rlmega sft`", "rows": "a loop over plain rows"}
_ACCEPT = "trainer.accept_changes=true"


@dataclass
class Start:
    identity: Identity
    step: int = 0  # that the checkpoint holds
    checkpoint: Path | None = None
    manifest: dict[str, Any] = field(default_factory=dict)
    logged: bool = False  # whether metrics.jsonl has that step
    again: bool = False  # the same run stopped before its first checkpoint
    accepts_changes: bool = False
    branched_from: Path | None = None  # if the run has no checkpoint of its own yet
    changes: list[str] = field(default_factory=list)
    state: dict[str, Any] = field(default_factory=dict)  # the loop's own
    position: dict[str, Any] = field(default_factory=lambda: {"cursor": 0, "open": []})  # in the data
    earlier_mixes: list[EarlierMix] = field(default_factory=list)


def find_start(config: Config, inputs: Inputs) -> Start:
    """Raises InputError, and changes nothing on disk."""
    folder = config.run_folder
    identity = identify(config, inputs)
    checkpoints = step_folders(folder)
    rows = read_metrics(folder)
    if not config.loop.trains:
        _check_free_for_evaluation(config, inputs, identity, bool(checkpoints) or any(rows))
    if not checkpoints:
        _check_evaluation_stays(config, identity)
        # Validation before training is no loss.
        return _start_over(config, inputs, identity) if any(rows) else Start(identity)

    step = max(checkpoints)
    start = Start(identity, step, checkpoints[step], _read_latest(checkpoints), logged=step in rows)
    origin, origin_step = branch_point(folder)
    start.branched_from = origin if config.trainer.branch_from and step == origin_step else None
    start.accepts_changes = config.trainer.accept_changes or bool(start.branched_from)
    saved = start.manifest["run"]
    found = list(differences(saved, identity, config, inputs))
    _check_models(config, inputs, start, found)
    _check_changes(config, inputs, start, found)
    moved = ("trainer.output_dir", "trainer.branch_from") if start.branched_from else ()
    start.changes = [difference.text for difference in found if not difference.text.startswith(moved)]
    start.state = dict(start.manifest.get("state", {}))
    per_step = saved["config"].get("data.prompts_per_step", config.data.prompts_per_step)
    start.position = start.manifest.get("position") or {"cursor": step * per_step, "open": []}
    start.earlier_mixes = _earlier_mixes(start, config, per_step)
    kl_coef = start.manifest["kl_coef"]
    if kl_coef is not None and saved["config"].get("algorithm.kl_reward_coef") == config.algorithm.kl_reward_coef:
        start.state["kl_coef"] = kl_coef  # else the adaptive coefficient starts again from the new value
    return start


def _earlier_mixes(start: Start, config: Config, per_step: int) -> list[EarlierMix]:
    """The checkpoint's, and then its own if this start changes that."""
    mixes = [EarlierMix(**each) for each in start.manifest.get("earlier_mixes", ())]
    weights = start.manifest["run"]["config"].get("data.weights") or {}
    size = config.data.prompts_per_step
    if weights == config.data.weights and (per_step == size or not (weights or mixes)):
        return mixes
    end = start.position["cursor"] if start.manifest.get("position") else start.step * size  # as in SFT
    return [*(each for each in mixes if each.end <= end), EarlierMix(weights, per_step, end)]


def _check_free_for_evaluation(config: Config, inputs: Inputs, identity: Identity, has_trained: bool) -> None:
    """Only the same evaluation may take the place of an earlier one."""
    folder = config.run_folder
    elsewhere = "Choose another trainer.output_dir"
    require(
        not has_trained,
        f"{folder} holds a training run. {elsewhere}. To validate that run, give it or a checkpoint as model.path.",
    )
    old = read_identity(folder / RUN_FILE)
    if old and read_metrics(folder):
        found = differences(old, identity, config, inputs)
        other = "; ".join(each.text for each in found if each.binds or each == CONTENTS["validation"])
        require(
            not other or config.trainer.accept_changes,
            f"{folder} holds another validation. What differs: {other}. {elsewhere}, or add {_ACCEPT} to replace it.",
        )


def _check_evaluation_stays(config: Config, identity: Identity) -> None:
    """Training may take the folder of an evaluation that its own first validation repeats."""
    folder = config.run_folder
    old = read_identity(folder / RUN_FILE)
    if config.loop.trains and old.get("trains") is False and read_metrics(folder):
        same = old["model_sha256"] == identity["model_sha256"] and yardstick(old) == yardstick(identity)
        require(
            (same and config.trainer.validate_first) or config.trainer.accept_changes,
            f"{folder} holds the results of `rlmega eval`. Choose another trainer.output_dir, or add {_ACCEPT} to "
            "replace them.",
        )


def _read_latest(checkpoints: dict[int, Path]) -> dict[str, Any]:
    """Its manifest. The tensors are verified later, as they are read."""
    *earlier, step = checkpoints
    try:
        manifest = read_manifest(checkpoints[step])
        check_files(checkpoints[step], manifest)
    except InputError as error:
        instead = f"resume from step {earlier[-1]}" if earlier else "leave the run without a checkpoint"
        raise InputError(f"Cannot resume. {error} Moving {checkpoints[step]} away would {instead}.") from None
    return manifest


def _start_over(config: Config, inputs: Inputs, identity: Identity) -> Start:
    folder = config.run_folder
    old = read_identity(folder / RUN_FILE)
    refusal = f"{folder} already holds a run, with no checkpoint to resume from."
    elsewhere = "Choose another trainer.output_dir, or delete that folder."
    require(bool(old) and old["config"].get("trainer.save_every") is not None, f"{refusal} {elsewhere}")
    found = list(differences(old, identity, config, inputs))
    binding = _binding(found)
    require(
        not binding or config.trainer.accept_changes,
        f"{refusal} What differs: {binding}. {elsewhere} To start that run over with these changes, add {_ACCEPT}.",
    )
    return Start(identity, again=True, changes=[difference.text for difference in found])


def _check_models(config: Config, inputs: Inputs, start: Start, found: list[Difference]) -> None:
    if CONTENTS["trainer"] in found:
        raise InputError(
            f"{config.run_folder} holds a run of {_LOOPS[start.manifest['run']['trainer']]}, which "
            f"{_LOOPS[inputs.trainer]} cannot resume. Choose another trainer.output_dir. To start from that run's "
            "weights, give its folder as model.path."
        )
    for other in config.loop.others:
        require(
            not other.trains or other.name in start.manifest["updates"],
            f"{start.checkpoint} has no model {other.name}, which this loop trains. Choose another trainer.output_dir.",
        )
    require(
        not config.has_critic or "critic" in start.manifest["updates"],
        f"{start.checkpoint} has no critic, and algorithm.advantage={config.algorithm.advantage} needs one. "
        "Give that folder as model.path, with another trainer.output_dir.",
    )


def _check_changes(config: Config, inputs: Inputs, start: Start, found: list[Difference]) -> None:
    """`found` is against the checkpoint. run.json holds what the last start accepted, which may not be saved yet."""
    folder = config.run_folder
    binding = _binding(found)
    refusal = f"{folder} holds a different run, saved at step {start.step}. What differs: {binding}."
    fixed = " or ".join(dict.fromkeys(difference.lasting for difference in found if difference.lasting))
    require(
        not (fixed and start.branched_from),
        f"A branch cannot change {fixed}. What differs from {start.branched_from}: {binding}. To take only its "
        "weights, give it as model.path, without trainer.branch_from.",
    )
    require(
        not fixed,
        f"{refusal} A run cannot change {fixed}. Choose another "
        f"trainer.output_dir. To start from that run's weights, give {start.checkpoint} as model.path.",
    )
    if not binding or start.accepts_changes:
        return
    last = read_identity(folder / RUN_FILE)
    require(
        bool(last) and not _binding(differences(last, start.identity, config, inputs)),
        f"{refusal} To continue that run with these changes, add {_ACCEPT}. Or choose another trainer.output_dir.",
    )


def _binding(found: Iterable[Difference]) -> str:
    return "; ".join(difference.text for difference in found if difference.binds)
