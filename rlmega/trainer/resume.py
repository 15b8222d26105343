"""Decides, before any model loads, whether a run starts, resumes, or must not touch its folder."""

import hashlib
import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rlmega.config import Config
from rlmega.config.checks import require
from rlmega.config.schema import leaves
from rlmega.data.prompts import read_template
from rlmega.errors import InputError
from rlmega.models.manifest import check_files, read_manifest, step_folders
from rlmega.rollout.dumps import step_file
from rlmega.trainer.folder import RUN_FILE, read_metrics, replay_folder, run_folder
from rlmega.trainer.preflight import Inputs

# Keys, by prefix, that decide what is learned. The rest only say where, how fast and for how long.
_BINDING = (
    *(
        "algorithm.",
        "actor.",
        "critic.",
        "reward.function",
        "reward.kwargs",
        "reward.model.",
        "trainer.seed",
        "trainer.critic_warmup",
    ),
    *("data.prompts_per_step", "data.shuffle", "rollout.samples_per_prompt", "rollout.max_response_tokens"),
    "data.max_image_pixels",
    *("rollout.temperature", "rollout.top_", "rollout.function", "rollout.tools.functions", "rollout.tools.max_"),
)
# Exceptions, by suffix.
_FREE = (".path", ".tokens_per_microbatch", ".recompute", ".share_prompts", ".layers", ".transformer_overrides")
_CONTENTS = {
    "trainer": "the trainer (ppo or sft)",
    "model_sha256": "the model (model.path)",
    "critic_sha256": "the critic's starting model (critic.path)",
    "reward_sha256": "the reward model (reward.model.path)",
    "data_sha256": "the training data or its chat template",
}


@dataclass
class Start:
    identity: dict[str, Any]  # what makes this run this run
    step: int = 0  # that the checkpoint holds
    checkpoint: Path | None = None
    manifest: dict[str, Any] = field(default_factory=dict)
    logged: bool = False  # whether metrics.jsonl has that step
    again: bool = False  # the same run stopped before its first checkpoint
    changes: list[str] = field(default_factory=list)


def find_start(config: Config, inputs: Inputs) -> Start:
    """Raises InputError, and changes nothing on disk."""
    folder, identity = run_folder(config), _identity(config, inputs)
    checkpoints, rows = step_folders(folder), read_metrics(folder)
    if not checkpoints:
        if not any(rows):  # validation before training is no loss
            return Start(identity)
        old = _read_identity(folder)
        meant_to_save = old.get("config", {}).get("trainer.save_every") is not None
        require(
            meant_to_save and not any(binds for _, binds in _differences(old, identity)),
            f"{folder} already holds a run, with no checkpoint to resume from. Choose another trainer.output_dir, "
            "or delete that folder.",
        )
        return Start(identity, again=True)

    *earlier, step = checkpoints
    try:
        manifest = read_manifest(checkpoints[step])
        check_files(checkpoints[step], manifest)
    except InputError as error:
        instead = f"resume from step {earlier[-1]}" if earlier else "leave the run without a checkpoint"
        raise InputError(f"Cannot resume. {error} Moving {checkpoints[step]} away would {instead}.") from None

    # By the checkpoint and not run.json, so that deleting that file does not allow it.
    require(
        (trainer := manifest["run"].get("trainer", "ppo")) == inputs.trainer,
        f"{folder} holds a run of `rlmega {trainer}`, which `rlmega {inputs.trainer}` cannot resume. Choose another "
        "trainer.output_dir. To start from that run's weights, give its folder as model.path.",
    )
    differences = list(_differences(_read_identity(folder), identity))
    if binding := [text for text, binds in differences if binds]:
        raise InputError(
            f"{folder} holds a different run, saved at step {step}. What differs: {'; '.join(binding)}. "
            f"Choose another trainer.output_dir. To continue that run with these changes, delete {folder / RUN_FILE}."
        )
    require(
        not config.has_critic or "critic" in manifest["updates"],
        f"{checkpoints[step]} has no critic, and algorithm.advantage={config.algorithm.advantage} needs one. "
        "Give that folder as model.path, with another trainer.output_dir.",
    )
    changes = [text for text, _ in _differences(manifest["run"], identity)]
    return Start(identity, step, checkpoints[step], manifest, step in rows, changes=changes)


def _identity(config: Config, inputs: Inputs) -> dict[str, Any]:
    data = hashlib.sha256(step_file(replay_folder(config), 1).read_bytes() if config.replays else b"")
    # The rows and the template, not the token ids: some templates print today's date. Part of checkpoint format 1.
    if not config.replays:
        own = config.data.chat_template
        template = read_template(own) if own else inputs.tokenizer.chat_template
        for item in itertools.chain([(template, config.data.chat_template_kwargs)], inputs.contents()):
            data.update(json.dumps(item, default=str).encode())
    identity = {"model_sha256": inputs.policy.fingerprint(), "data_sha256": data.hexdigest()}
    identity |= {"critic_sha256": inputs.critic.fingerprint()} if inputs.critic else {}
    identity["reward_sha256"] = inputs.reward_model.source.fingerprint() if inputs.reward_model else ""
    return identity | {"trainer": inputs.trainer, "config": _settings(config)}


def _settings(config: Config) -> dict[str, Any]:
    """Through JSON, so that they compare equal to what is read back."""
    return json.loads(json.dumps({name: value for name, _, value in leaves(config)}, default=str))


def _read_identity(folder: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((folder / RUN_FILE).read_bytes()))
    except FileNotFoundError:
        return {}
    except (ValueError, TypeError):
        raise InputError(f"{folder / RUN_FILE} is damaged. Delete it to resume without comparing the runs.") from None


def _differences(old: dict[str, Any], new: dict[str, Any]) -> Iterator[tuple[str, bool]]:
    """Each difference in words, and whether it makes this another run. A key newer than `old` was at its default."""
    for name, what in _CONTENTS.items():
        if name in old and name in new and old[name] != new[name]:
            yield what, True
    before = _settings(Config()) | old.get("config", new["config"])
    for name, value in new["config"].items():
        if (was := before[name]) != value:
            binds = name.startswith(_BINDING) and not name.endswith(_FREE)
            yield f"{name} was {json.dumps(was)} and is {json.dumps(value)}", binds
