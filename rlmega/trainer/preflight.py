"""Reads and checks everything that a run needs, cheapest first, before any process group or model exists."""

import dataclasses
import importlib.util
import itertools
from collections.abc import Iterable, Iterator, Sequence, Sized
from dataclasses import dataclass, field
from typing import Any, ClassVar

from rlmega.config import Config
from rlmega.config.checks import check_fits, require
from rlmega.config.layout import check_embedded, check_engines, check_layout
from rlmega.config.overrides import megatron_settings
from rlmega.config.rl import ADVANTAGE_NAMES, LOSS_NAMES
from rlmega.config.rl_checks import check_recipe
from rlmega.config.schema import DataConfig
from rlmega.data.images import ImageLayout
from rlmega.data.lengths import Lengths
from rlmega.data.messages import function_of
from rlmega.data.prompts import Prompt, encode_prompts
from rlmega.data.rows import Row, load_rows
from rlmega.data.store import progress
from rlmega.distributed.launch import Placement
from rlmega.errors import InputError
from rlmega.inference.sglang_server import check_installed
from rlmega.models.positions import check_positions
from rlmega.models.source import ModelSource
from rlmega.plan.scenario import Work
from rlmega.rewards.checks import check_scorable
from rlmega.rewards.model import Classifier
from rlmega.rewards.pool import RewardPool
from rlmega.rollout.dumps import check_images, count_steps, read_step, step_file
from rlmega.rollout.function import check_tool_template, open_rollout_function
from rlmega.runs.folder import check_folder, replay_folder
from rlmega.runs.origins import open_model


@dataclass
class Inputs:
    trainer: ClassVar[str] = "ppo"
    policy: ModelSource
    critic: ModelSource | None
    backend: str = "replay"
    steps: int = 0
    tokenizer: Any = None
    train: Sequence[Prompt] = ()  # on disk: each look-up reads one
    val: Sequence[Prompt] = ()
    lengths: dict[str, Lengths] = field(default_factory=dict)  # of "train" and "val"
    replayed: Work = field(default=Work(), kw_only=True)  # the largest step of a replay
    reward_model: Classifier | None = field(default=None, kw_only=True)
    warnings: list[str] = field(default_factory=list, kw_only=True)  # about the data

    @property
    def dropped(self) -> int:
        return sum(lengths.dropped for lengths in self.lengths.values())

    @property
    def longest(self) -> int:
        """The most tokens in a prompt, or in a row of SFT."""
        return max((lengths.longest for lengths in self.lengths.values()), default=0)

    def contents(self) -> Iterator[Any]:
        """The training rows, for the hash that tells runs apart."""
        for prompt in progress(self.train, "hashing", len(self.train)):
            row = prompt.row
            rare = [*(span.digest for span in prompt.image_spans), *([row.variables] if row.variables else [])]
            yield row.prompt, row.data_source, row.ground_truth, row.extra_info, *rare


def preflight(config: Config, placement: Placement) -> Inputs:
    """Raises InputError."""
    check_layout(config.parallel, placement.ranks)
    check_recipe(config)
    check_folder(config)
    _check_own_algorithm(config, placement)
    inputs = _for_replay(config, placement) if config.replays else _for_generation(config, placement)
    check_weights(config, inputs)
    return inputs


def check_weights(config: Config, inputs: Inputs) -> None:
    """The last check, since it downloads them."""
    for source in filter(None, (inputs.policy, inputs.critic)):
        require(bool(source.tensors), f"{source.key}: {source.name} holds no weights.")
    require(
        not (inputs.policy.saved and inputs.policy.saved_weights.is_critic),
        f"model.path: {inputs.policy.name} is a critic. Give it as critic.path, and an actor here.",
    )
    for name, role, model in (("actor", config.actor, inputs.policy), ("critic", config.critic, inputs.critic)):
        if model:
            model.lora_projections(name, role)  # refuses targets that name nothing
            if model.family.tower:
                model.image_processor  # noqa: B018 (refuses a folder that has none)


def _check_own_algorithm(config: Config, placement: Placement) -> None:
    algorithm = config.algorithm
    if algorithm.advantage in ADVANTAGE_NAMES and algorithm.loss in LOSS_NAMES:
        return
    from rlmega.algorithms import custom  # it imports torch, which the cheaper checks should not wait for

    if algorithm.advantage not in ADVANTAGE_NAMES:
        custom.check_advantage(algorithm, placement.ranks)
    if algorithm.loss not in LOSS_NAMES:
        custom.check_loss(algorithm, placement.ranks)


def read_data(config: Config) -> tuple[DataConfig, Sequence[Row], Sequence[Row]]:
    """What needs no model: the settings with the tools added, and the training and validation rows."""
    _, data = open_rollout_function(config)
    train_rows = load_rows(data.train_files, data)
    val_rows = load_rows(data.val_files, data)
    check_enough(config, train_rows, "rows")
    if not config.rollout.function:  # which may give the rewards itself
        check_scorable(_each("checking", train_rows, val_rows), config.reward)
    if config.rollout.tools.functions and not config.rollout.function:
        _check_tools_exist(_each("checking tools", train_rows, val_rows), data.chat_template_kwargs["tools"])
    return data, train_rows, val_rows


def _check_tools_exist(rows: Iterable[Row], schemas: Sequence[dict[str, Any]]) -> None:
    """A row's own tools are shown in place of the run's, so each must be one that the run can call."""
    known = [function_of(schema)["name"] for schema in schemas]
    for row in rows:
        for tool in row.variables.get("tools", ()):
            name = function_of(tool).get("name")
            require(
                name in known,
                f"{row.place} offers the tool {name!r:.80}, and rollout.tools.functions has only {', '.join(known)}. "
                "Add it there, or take it out of the row's tools.",
            )


def encode_data(
    config: Config, inputs: Inputs, data: DataConfig, train_rows: Sequence[Row], val_rows: Sequence[Row]
) -> None:
    """Fills `inputs` from what `read_data` gave. `rlmega data check` runs these two, and so sees what training sees."""
    inputs.tokenizer = inputs.policy.tokenizer(config.model.trust_remote_code)
    vocabulary = inputs.policy.hf.vocab_size
    layout = image_layout(config, inputs)
    inputs.train, inputs.lengths["train"] = encode_prompts(train_rows, inputs.tokenizer, data, vocabulary, layout)
    inputs.warnings += layout.warnings() if layout else []
    inputs.val, inputs.lengths["val"] = encode_prompts(val_rows, inputs.tokenizer, data, vocabulary, layout)
    if layout and inputs.critic and any(prompt.image_spans for prompt in inputs.train):
        _check_critic_sees(inputs)
    check_enough(config, inputs.train, f"prompts within data.max_prompt_tokens ({data.max_prompt_tokens})")
    require(
        bool(inputs.val) or not val_rows,
        f"Every prompt in data.val_files is over data.max_prompt_tokens ({data.max_prompt_tokens}). Raise that.",
    )
    response = config.rollout.max_response_tokens
    _check_positions(
        inputs,
        inputs.longest + response,
        f"The longest prompt ({inputs.longest}) plus rollout.max_response_tokens ({response})",
        "Lower that or data.max_prompt_tokens",
    )
    if config.rollout.tools.functions:
        check_tool_template(inputs.tokenizer, data, inputs.train)
    inputs.steps = config.trainer.steps or data.epochs * len(inputs.train) // data.prompts_per_step


def image_layout(config: Config, inputs: Inputs) -> ImageLayout | None:
    tower = inputs.policy.family.tower
    if not (tower):
        return None
    return ImageLayout(tower, inputs.policy.image_processor, inputs.tokenizer, config.data.max_image_pixels)


def _check_critic_sees(inputs: Inputs) -> None:
    if inputs.critic:
        ours = inputs.policy.family.tower
        theirs = inputs.critic.family.tower
        require(
            bool(ours and theirs and ours.side == theirs.side),
            f"critic.path: {inputs.critic.name} cannot read the actor's images. Choose one of the actor's family.",
        )


def _each(doing: str, *sets: Sequence[Row]) -> Iterator[Row]:
    return progress(itertools.chain(*sets), doing, sum(map(len, sets)))


def _for_generation(config: Config, placement: Placement) -> Inputs:
    data, train_rows, val_rows = read_data(config)
    if config.reward.function:
        RewardPool(dataclasses.replace(config.reward, workers=1)).close()
    if config.rollout.backend == "sglang" or (config.rollout.backend == "auto" and config.rollout.sglang.python):
        check_installed(config.rollout.sglang)

    inputs = open_models(config, placement)
    _check_length(inputs, config.context)
    if config.reward.model.path:
        inputs.reward_model = classifier = Classifier(config)
        sources = filter(None, (inputs.policy, inputs.critic, classifier.source))
        try:
            check_layout(config.parallel, placement.ranks, [source.family.divisible() for source in sources])
        except InputError as error:  # the others have passed already
            raise InputError(f"reward.model.path: {error}") from None
        for row in _each("trying the reward model's template", train_rows, val_rows):
            classifier.render(row, "")
    inputs.backend = pick_backend(config)
    if inputs.backend == "sglang":
        check_engines(config.rollout.tp, placement.local_ranks, inputs.policy.family.divisible())
        require(
            all(block.sglang_runs_on_cpu for block in inputs.policy.family.kinds) or _has_gpu(),
            "SGLang cannot run latent attention on a CPU. Set rollout.backend=embedded.",
        )
    else:
        check_embedded(config.rollout.tp)
    encode_data(config, inputs, data, train_rows, val_rows)
    return inputs


def _for_replay(config: Config, placement: Placement) -> Inputs:
    folder = replay_folder(config)
    available = count_steps(folder)
    steps = config.trainer.steps or available
    require(steps <= available, f"trainer.steps is {steps}, but {folder} holds only {available}. Lower it.")
    inputs = open_models(config, placement)
    inputs.steps = steps
    for step in range(1, steps + 1):
        samples = read_step(folder, step, inputs.policy.hf.vocab_size)
        file = step_file(folder, step)
        inputs.replayed = inputs.replayed.holding(samples)
        longest = inputs.replayed.longest  # if it is too long, it is this file's: the earlier ones have passed
        check_fits(config, longest, f"The longest sample in {file}")
        _check_length(inputs, longest)
        _check_positions(inputs, longest, f"The longest sample in {file}", "Replay shorter samples")
        check_images(file, samples, inputs.policy.family.tower)
        if any(sample.images for sample in samples):
            _check_critic_sees(inputs)
        scored = [sample for sample in samples if sample.reward is not None]
        require(
            config.algorithm.advantage != "remax" or all(sample.baseline is not None for sample in scored),
            f"{file} has rows without a baseline, which ReMax needs. Dump a ReMax run, or change algorithm.advantage.",
        )
        require(
            config.algorithm.importance.mode == "none" or all(sample.logprobs for sample in scored),
            f"{file} has rows without logprobs, which importance weights need. Set algorithm.importance.mode=none.",
        )
        groups = len({sample.group for sample in samples})
        require(
            config.algorithm.updates_per_step <= groups,
            f"{file} has {groups} group(s), and each update needs one. Lower algorithm.updates_per_step.",
        )
    return inputs


def open_models(config: Config, placement: Placement) -> Inputs:
    policy = open_model(config, "model.path")
    critic = open_model(config, "critic.path") if config.has_critic and config.critic.path else policy.critic(config)
    if critic:
        critic.check_reads(policy, config.model.trust_remote_code)
    check_layout(config.parallel, placement.ranks, [source.family.divisible() for source in (policy, critic) if source])
    for role, source in ((config.actor, policy), (config.critic, critic)):
        if source:
            megatron_settings(role, config.parallel, source.family.divisible())  # refuses overrides that do not fit
    return Inputs(policy, critic)


def _check_length(inputs: Inputs, longest: int) -> None:
    for source in filter(None, (inputs.policy, inputs.critic)):
        source.check_supported(longest)


def _check_positions(inputs: Inputs, tokens: int, what: str, fix: str) -> None:
    for source in filter(None, (inputs.policy, inputs.critic)):
        check_positions(source, tokens, what, fix)


def check_enough(config: Config, found: Sized, what: str) -> None:
    require(
        len(found) >= config.data.prompts_per_step,
        f"data.train_files ({', '.join(config.data.train_files)}) hold {len(found)} {what}, fewer than "
        f"data.prompts_per_step ({config.data.prompts_per_step}). Lower that, or add data.",
    )


def _has_gpu() -> bool:
    import torch

    return torch.cuda.is_available()


def pick_backend(config: Config) -> str:
    if config.rollout.backend != "auto":
        return config.rollout.backend
    at_hand = config.rollout.sglang.python or (_has_gpu() and importlib.util.find_spec("sglang"))
    return "sglang" if at_hand else "embedded"
