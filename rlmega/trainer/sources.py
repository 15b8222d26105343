"""Counts a run's rows by their data_source, and checks the keys that name those."""

from array import array
from collections.abc import Collection, Iterable, Sequence

from rlmega.config import Config
from rlmega.config.checks import require
from rlmega.config.rl import LOSS_NAMES
from rlmega.config.rl_checks import check_baseline
from rlmega.data.mixing import Census
from rlmega.data.prompts import Prompt
from rlmega.data.store import progress
from rlmega.errors import did_you_mean
from rlmega.rewards.unscored import goes_unscored, rewards_any_row
from rlmega.runs.inputs import Inputs


def take_census(config: Config, train: Iterable[str], val: Iterable[str]) -> Census:
    """Takes each row's data_source. Raises InputError."""
    census = Census()
    if not (config.data.weights or config.has_teacher):
        return census
    for index, source in enumerate(progress(train, "counting")):
        census.members.setdefault(source, array("I")).append(index)
    weights = config.data.weights
    _check_known("data.weights", weights, census.members, "training row")
    for source in census.members if weights else ():
        require(source in weights, f"data.weights has no weight for the data_source {source!r:.80}. 0 leaves it out.")
    check_taught(config, [source for source in census.members if weights.get(source, 1)], {*census.members, *val})
    return census


def count_prompts(config: Config, train: Sequence[Prompt], val: Sequence[Prompt]) -> Census:
    census = take_census(config, *((prompt.row.data_source for prompt in prompts) for prompts in (train, val)))
    if config.has_teacher and not rewards_any_row(config):
        for split, prompts in (("train", train), ("val", val)):
            census.unscored[split] = _unscored_sources(config, prompts)
    return census


def _unscored_sources(config: Config, prompts: Iterable[Prompt]) -> set[str]:
    """A gap among a source's ground truths is a mistake."""
    firsts: dict[bool, dict[str, str]] = {False: {}, True: {}}
    for prompt in prompts:
        firsts[goes_unscored(prompt.row, config)].setdefault(prompt.row.data_source, prompt.row.place)
    for source, place in firsts[True].items():
        require(
            source not in firsts[False],
            f"{place} has no ground truth, and other rows of the data_source {source!r:.80} have one. Add it, or give "
            "the rows that only the teacher should teach a data_source of their own.",
        )
    return set(firsts[True])


def check_taught(config: Config, trained: Collection[str], known: Collection[str]) -> None:
    """`trained` are the sources that steps draw from, of those that are `known`."""
    if not (config.has_teacher and config.loop.trains) or config.loop.data == "rows":
        return
    _check_known("teacher.by_source", config.teacher.by_source, known, "row")
    for source in trained if config.algorithm.loss == "none" else ():
        require(
            bool(config.teacher.path_for(source)),
            f"The data_source {source!r:.80} has no teacher, so with algorithm.loss=none it would teach nothing. "
            "Give it one in teacher.by_source, or set teacher.path.",
        )


def settle_policy_loss(config: Config, inputs: Inputs) -> None:
    """Where no row has a reward, every advantage would be 0, and the policy loss is not computed."""
    algorithm = config.algorithm
    census = inputs.census
    drawn = {source: len(rows) for source, rows in census.members.items() if config.data.weights.get(source, 1)}
    unscored = sum(drawn.get(source, 0) for source in census.unscored.get("train", ()))
    if unscored and algorithm.loss != "none":
        inputs.warnings.append(
            f"reward   none for {unscored:,} of {sum(drawn.values()):,} training prompts, which have no ground truth: "
            "only the teacher teaches them"
        )
        reads_scores_alone = algorithm.loss in LOSS_NAMES and not (
            algorithm.kl_reward_coef or algorithm.overlong_buffer
        )
        if unscored == sum(drawn.values()) and config.loop.built_in and reads_scores_alone and not config.has_critic:
            algorithm.loss = "none"
    require(
        not unscored or algorithm.loss == "none" or algorithm.advantage not in ("gae", "reinforce++"),
        f"{unscored:,} training prompts have no reward, and algorithm.advantage={algorithm.advantage} would take that "
        "for a score of 0. Choose grpo, rloo or remax, which compare within a prompt, or set algorithm.loss=none.",
    )
    require(
        not (unscored and algorithm.refill_rounds),
        f"{unscored:,} training prompts have no reward, and algorithm.refill_rounds would replace them all. Unset it.",
    )
    check_baseline(config)


def _check_known(key: str, named: Iterable[str], known: Collection[str], kind: str) -> None:
    for source in named:
        require(
            source in known,
            f"{key} names the data_source {source!r:.80}, which no {kind} has.{did_you_mean(source, known)} "
            f"Remove it, or use one of: {', '.join(sorted(known)):.300}.",
        )
