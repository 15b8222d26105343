"""Reads and checks everything that a run needs, cheapest first, before any process group or model exists."""

import importlib.util
import itertools
from collections.abc import Iterable, Iterator, Sequence, Sized
from typing import Any

from rlmega.config import Config
from rlmega.config.checks import check_fits, require
from rlmega.config.engines import check_embedded, check_engines, check_ranks
from rlmega.config.overrides import megatron_settings
from rlmega.config.rl import ADVANTAGE_NAMES, LOSS_NAMES
from rlmega.config.rl_checks import check_recipe
from rlmega.config.schema import DataConfig
from rlmega.data.files import load
from rlmega.data.images import ImageLayout
from rlmega.data.messages import function_of
from rlmega.data.prompts import encode_prompts
from rlmega.data.rows import Row, load_rows, source_of
from rlmega.data.spreadsheets import Expected
from rlmega.data.store import progress
from rlmega.distributed.launch import Placement
from rlmega.errors import InputError
from rlmega.inference import fp8
from rlmega.inference.sglang_server import check_installed, check_window, own_flags
from rlmega.models.positions import check_positions
from rlmega.models.source import ModelSource
from rlmega.rewards.checks import check_scorable
from rlmega.rewards.model import Classifier
from rlmega.rewards.pool import check_scorers
from rlmega.rewards.unscored import goes_unscored
from rlmega.rollout.dumps import check_images, count_steps, read_step, step_file
from rlmega.rollout.function import check_tool_template, open_rollout_function
from rlmega.runs.folder import check_folder
from rlmega.runs.inputs import Inputs, RowInputs
from rlmega.runs.origins import open_model, open_other_model
from rlmega.runs.prepared import load_prepared, prepared_file
from rlmega.trainer.needs import needed_models
from rlmega.trainer.sources import check_taught, count_prompts, settle_policy_loss, take_census


def preflight(config: Config, placement: Placement) -> Inputs:
    """For a loop that trains on rollouts. Raises InputError."""
    check_ranks(config, placement.ranks)
    check_recipe(config)
    check_folder(config)
    _try_plugins(config, placement)
    inputs = _for_replay(config, placement) if config.replays else _for_generation(config, placement)
    settle_policy_loss(config, inputs)
    if config.actor.replay_routing and not inputs.policy.family.routing:
        inputs.warnings.append("warning: no effect, since the model has no experts: actor.replay_routing.")
        config.actor.replay_routing = False
    check_weights(config, inputs)
    return inputs


def rows_preflight(config: Config, placement: Placement) -> RowInputs:
    """For a loop that makes its own samples. Raises InputError."""
    check_ranks(config, placement.ranks)
    check_folder(config)
    data = config.data
    rows = load(data.train_files, lambda columns: columns.values, Expected())
    val_rows = load(data.val_files, lambda columns: columns.values, Expected())
    if data.train_files:
        check_enough(config, rows, "rows")
    models = open_models(config, placement)
    inputs = RowInputs(models.policy, models.critic, models.others, models.teachers, rows=rows, val_rows=val_rows)
    inputs.census = take_census(config, (source_of(row.get("data_source"), data) for row in rows), ())
    inputs.steps = steps_over(config, rows)
    _check_length(inputs, config.sft.max_tokens)
    check_weights(config, inputs)
    return inputs


def check_weights(config: Config, inputs: Inputs) -> None:
    """The last check, since it downloads them."""
    for source in inputs.sources:
        require(bool(source.tensors), f"{source.key}: {source.name} holds no weights.")
    require(
        not (inputs.policy.saved and inputs.policy.saved_weights.is_critic),
        f"model.path: {inputs.policy.name} is a critic. Give it as critic.path, and an actor here.",
    )
    for needed in needed_models(config, inputs):
        if needed.trains:
            needed.source.lora_projections(needed.name, needed.role)  # refuses targets that name nothing
        if needed.source.family.tower:
            needed.source.image_processor  # noqa: B018 (refuses a folder that has none)


def _try_plugins(config: Config, placement: Placement) -> None:
    if config.algorithm.advantage in ADVANTAGE_NAMES and config.algorithm.loss in LOSS_NAMES:
        return
    from rlmega.algorithms.trial import try_plugins  # it imports torch, which the cheaper checks should not wait for

    try_plugins(config, placement.ranks - config.rollout_ranks)


def read_data(config: Config) -> tuple[DataConfig, Sequence[Row], Sequence[Row]]:
    """What needs no model: the settings with the tools added, and the training and validation rows."""
    _, data = open_rollout_function(config)
    train_rows = load_rows(data.train_files, data)
    val_rows = load_rows(data.val_files, data)
    check_enough(config, train_rows, "rows")
    if not config.rollout.function:  # which may give the rewards itself
        scored = (row for row in _each("checking", train_rows, val_rows) if not goes_unscored(row, config))
        check_scorable(scored, config.reward, whole=config.loop.trains)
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
    inputs.data_warnings += layout.warnings() if layout else []
    inputs.val, inputs.lengths["val"] = encode_prompts(val_rows, inputs.tokenizer, data, vocabulary, layout)
    inputs.has_images = bool(layout) and any(row.images for row in itertools.chain(train_rows, val_rows))
    if inputs.has_images:
        check_sight(inputs, critic=bool(inputs.critic) and any(prompt.image_spans for prompt in inputs.train))
    _check_prompts(config, inputs, data)
    inputs.census = count_prompts(config, inputs.train, inputs.val)
    require(
        bool(inputs.val) or not val_rows,
        f"Every prompt in data.val_files is over data.max_prompt_tokens ({data.max_prompt_tokens}). Raise that.",
    )
    if config.rollout.tools.functions:
        check_tool_template(
            inputs.tokenizer, data, inputs.policy.stop_ids(inputs.tokenizer), inputs.train or inputs.val
        )


def _check_prompts(config: Config, inputs: Inputs, data: DataConfig) -> None:
    """What needs no pass over them."""
    check_enough(config, inputs.train, f"prompts within data.max_prompt_tokens ({data.max_prompt_tokens})")
    response = config.rollout.max_response_tokens
    _check_positions(
        inputs,
        inputs.longest + response,
        f"The longest prompt ({inputs.longest}) plus rollout.max_response_tokens ({response})",
        "Lower that or data.max_prompt_tokens",
    )
    inputs.steps = steps_over(config, inputs.train)


def image_layout(config: Config, inputs: Inputs) -> ImageLayout | None:
    tower = inputs.policy.family.tower
    if not tower:
        return None
    return ImageLayout(tower, inputs.policy.image_processor, inputs.tokenizer, config.data.max_image_pixels)


def check_sight(inputs: Inputs, critic: bool = True) -> None:
    """For data with images. A critic reads only those that train."""
    ours = inputs.policy.family.tower
    for source in filter(None, [inputs.critic if critic else None, *inputs.teachers]):
        theirs = source.family.tower
        require(
            bool(ours and theirs and ours.side == theirs.side),
            f"{source.key}: {source.name} cannot read the actor's images. Choose one of the actor's family.",
        )


def allow_images(config: Config, inputs: Inputs, validation: bool) -> None:
    """For those that a rollout function adds, of which the data shows nothing. Raises InputError."""
    check_sight(inputs, critic=not validation)
    if inputs.backend == "sglang":
        inputs.policy.check_sglang(config.context, True, _has_gpu())


def _each(doing: str, *sets: Sequence[Row]) -> Iterator[Row]:
    return progress(itertools.chain(*sets), doing, sum(map(len, sets)))


def _for_generation(config: Config, placement: Placement) -> Inputs:
    _, data = open_rollout_function(config)
    prepared = prepared_file(config, data.chat_template_kwargs.get("tools"))
    rows = None if prepared.exists() else read_data(config)
    first_generating = placement.ranks - (config.rollout_ranks or placement.ranks)
    if placement.rank in range(first_generating, placement.ranks, config.rollout.tp):  # the others score nothing
        check_scorers(config.reward)
    if config.rollout.backend == "sglang" or (config.rollout.backend == "auto" and config.rollout.sglang.python):
        check_installed(config.rollout.sglang)

    inputs = open_models(config, placement)
    _check_length(inputs, config.context)
    if config.reward.model.path:
        inputs.reward_model = _open_reward_model(config, inputs, placement)
    inputs.backend = pick_backend(config)
    _check_engine(config, inputs, placement.ranks - first_generating)
    inputs.prepared = prepared
    if load_prepared(inputs):
        inputs.tokenizer = inputs.policy.tokenizer(config.model.trust_remote_code)
        _check_prompts(config, inputs, data)
    else:
        _, train_rows, val_rows = rows or read_data(config)
        if inputs.reward_model:
            for row in _each("trying the reward model's template", train_rows, val_rows):
                inputs.reward_model.render(row, "")
        encode_data(config, inputs, data, train_rows, val_rows)
    if inputs.backend == "sglang" and inputs.has_images:
        inputs.policy.check_sglang(config.context, True, _has_gpu())
    return inputs


def _open_reward_model(config: Config, inputs: Inputs, placement: Placement) -> Classifier:
    classifier = Classifier(open_model(config, "reward.model.path"), config)
    _check_layout(config, placement, inputs.sources, [classifier.source])
    return classifier


def _check_layout(
    config: Config, placement: Placement, main: Sequence[ModelSource], further: Sequence[ModelSource]
) -> None:
    """All models run under one layout. If it fails only for a further one, the error names that."""

    def problem(sources: Sequence[ModelSource]) -> InputError | None:
        try:
            check_ranks(config, placement.ranks, [source.family.divisible() for source in sources])
        except InputError as error:
            return error
        return None

    error = problem([*main, *further])
    if error and not problem(main):
        raise InputError(f"{next(source.key for source in further if problem([*main, source]))}: {error}")
    if error:
        raise error


def _check_engine(config: Config, inputs: Inputs, ranks: int) -> None:
    """`ranks` are those that generate."""
    family = inputs.policy.family
    if inputs.backend == "sglang":
        check_engines(config.rollout, ranks, family.divisible())
        inputs.policy.check_sglang(config.context, False, _has_gpu())
        check_window(own_flags(config.rollout.sglang), family.narrowest_window(config.context))
    else:
        check_embedded(config.rollout.tp)
    if config.rollout.quantization:
        fp8.check(family, inputs.backend, config.model.dtype)


def _for_replay(config: Config, placement: Placement) -> Inputs:
    folder = config.replay_folder
    available = count_steps(folder)
    steps = config.trainer.steps or available
    require(steps <= available, f"trainer.steps is {steps}, but {folder} holds only {available}. Lower it.")
    inputs = open_models(config, placement)
    inputs.steps = steps
    lacks_logprobs = None
    sources: set[str] = set()
    for step in range(1, steps + 1):
        samples = read_step(folder, step, inputs.policy.hf.vocab_size, inputs.replayed_routing(config))
        file = step_file(folder, step)
        sequences = [each for sample in samples for each in sample.episode]
        inputs.replayed = inputs.replayed.holding(sequences)
        longest = inputs.replayed.longest  # if it is too long, it is this file's: the earlier ones have passed
        check_fits(config, longest, f"The longest sample in {file}")
        _check_length(inputs, longest)
        _check_positions(inputs, longest, f"The longest sample in {file}", "Replay shorter samples")
        check_images(file, sequences, inputs.policy.family.tower)
        if any(sample.images for sample in sequences):
            check_sight(inputs)
        sources |= {sample.data_source or "unknown" for sample in samples}
        scored = [sample for sample in sequences if sample.reward is not None]
        require(
            config.algorithm.advantage != "remax" or all(sample.baseline is not None for sample in scored),
            f"{file} has rows without a baseline, which ReMax needs. Dump a ReMax run, or change algorithm.advantage.",
        )
        stalest = max((each for sample in scored for each in sample.staleness(step)), default=0)
        config.rollout.max_staleness = max(config.rollout.max_staleness, stalest)  # the dumped run's, if it had one
        if not all(sample.logprobs for sample in scored):
            lacks_logprobs = lacks_logprobs or file
        groups = len({sample.group for sample in samples})
        require(
            config.algorithm.updates_per_step <= groups,
            f"{file} has {groups} group(s), and each update needs one. Lower algorithm.updates_per_step.",
        )
    check_taught(config, sources, sources)
    require(
        not (lacks_logprobs and (config.off_policy or config.old_logprobs == "rollout")),
        f"{lacks_logprobs} has rows without logprobs, which the correction for stale or quantized samples needs. "
        "Add them, or remove the rows' versions, rollout.max_staleness, rollout.quantization and "
        "algorithm.old_logprobs.",
    )
    require(
        not lacks_logprobs or config.importance.mode == "none",
        f"{lacks_logprobs} has rows without logprobs, which importance weights need. "
        "Set algorithm.importance.mode=none.",
    )
    return inputs


def open_models(config: Config, placement: Placement) -> Inputs:
    policy = open_model(config, "model.path")
    critic = open_model(config, "critic.path") if config.has_critic and config.critic.path else policy.critic(config)
    inputs = Inputs(policy, critic)
    for other in config.loop.others:
        inputs.others[other.name] = (
            open_other_model(config, f"the model {other.name}", other.path) if other.path else policy
        )
    if config.has_teacher:
        inputs.teachers = [open_other_model(config, key, path) for path, key in config.teacher.paths.items()]
    for source in inputs.sources[1:]:
        source.check_reads(policy, config.model.trust_remote_code)
    _check_layout(config, placement, inputs.sources[: len(inputs.sources) - len(inputs.teachers)], inputs.teachers)
    for needed in needed_models(config, inputs):
        megatron_settings(needed.role, config.parallel, needed.source.family.divisible())  # refuses what does not fit
    return inputs


def _check_length(inputs: Inputs, longest: int) -> None:
    for source in inputs.sources:
        source.check_supported(longest)


def _check_positions(inputs: Inputs, tokens: int, what: str, fix: str) -> None:
    for source in inputs.sources:
        check_positions(source, tokens, what, fix)


def check_enough(config: Config, found: Sized, what: str) -> None:
    """Under data.weights, rows may repeat within a step."""
    require(
        len(found) >= (1 if config.data.weights else config.data.prompts_per_step) or not config.loop.trains,
        f"data.train_files ({', '.join(config.data.train_files)}) hold {len(found)} {what}, fewer than "
        f"data.prompts_per_step ({config.data.prompts_per_step}). Lower that, or add data.",
    )


def steps_over(config: Config, rows: Sized) -> int:
    data = config.data
    return config.trainer.steps or max(data.epochs * len(rows) // data.prompts_per_step, min(len(rows), 1))


def _has_gpu() -> bool:
    import torch

    return torch.cuda.is_available()


def pick_backend(config: Config) -> str:
    if config.rollout.backend != "auto":
        return config.rollout.backend
    at_hand = config.rollout.sglang.python or (_has_gpu() and importlib.util.find_spec("sglang"))
    return "sglang" if at_hand else "embedded"
