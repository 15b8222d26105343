"""Three steps of the whole job equal a plain transformers trainer in fp32."""

import pytest
import torch
from plain import PlainTrainer, assert_trains_like_transformers
from ranks import configure, run_job
from recipes import GRPO, PPO
from tiny import uneven_steps, write_steps


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("recipe", [GRPO, PPO], ids=["grpo", "ppo"])
@pytest.mark.parametrize("model", ["llama", "qwen2"])
def test_three_steps(request, tmp_path, model, recipe, ranks):
    settings = recipe | {"model.path": request.getfixturevalue(model)}
    assert_trains_like_transformers(tmp_path, uneven_steps(), settings, ranks)


def test_off_policy_updates_with_every_clip_biting(tmp_path, qwen2):
    settings = GRPO | {
        "model.path": qwen2,
        "algorithm.updates_per_step": 2,
        "algorithm.epochs": 2,
        "algorithm.clip_low": 0.05,
        "algorithm.clip_high": 0.1,
        "algorithm.dual_clip": 1.05,
        "algorithm.normalize_std": False,
        "algorithm.kl_loss_estimator": "k2",
        "actor.lr_warmup_steps": 1,
        "actor.lr_schedule": "cosine",
        "actor.min_lr": 1e-5,
        "actor.weight_decay": 1.0,
        "actor.adam_beta1": 0.8,
        "actor.adam_beta2": 0.95,
        "actor.adam_eps": 1e-6,
        "actor.grad_clip": 0.1,
        "actor.recompute": True,
    }
    metrics = assert_trains_like_transformers(tmp_path, uneven_steps(), settings, ranks=2)
    assert all(step["actor/pg_clipfrac"] > 0 and step["actor/pg_clipfrac_lower"] > 0 for step in metrics)


def test_ppo_with_warm_up_adaptive_kl_and_a_critic_of_another_family(tmp_path, llama, qwen2):
    settings = PPO | {
        "model.path": llama,
        "critic.path": qwen2,
        "trainer.critic_warmup": 1,
        "algorithm.updates_per_step": 2,
        "algorithm.value_clip": 0.002,
        "algorithm.kl_reward_estimator": "abs",
        "algorithm.kl_target": 0.01,
        "algorithm.kl_horizon": 20,
        "critic.lr_warmup_steps": 2,
        "actor.lr_schedule": "cosine",
    }
    metrics = assert_trains_like_transformers(tmp_path, uneven_steps(steps=4), settings)
    assert "actor/grad_norm" not in metrics[0]
    assert max(step["critic/vf_clipfrac"] for step in metrics) > 0
    assert len({step["actor/reward_kl_penalty_coeff"] for step in metrics}) == 4


def test_sharing_prompts_changes_the_work_and_not_the_result(tmp_path, llama):
    computed = {}
    for share in (True, False):
        settings = {"model.path": llama, "actor.share_prompts": share}
        steps = uneven_steps()
        metrics = assert_trains_like_transformers(tmp_path / str(share), steps, settings)
        computed[share] = metrics[0]["perf/computed_tokens"]
    prompts = {row["group"]: len(row["prompt_ids"]) for row in steps[0]}
    responses = sum(len(row["response_ids"]) - 1 for row in steps[0])
    assert computed[True] == responses + sum(prompts.values())
    assert computed[False] == responses + sum(prompts[row["group"]] for row in steps[0])


def test_ppo_without_sharing(tmp_path, llama):
    settings = PPO | {"model.path": llama, "actor.share_prompts": False, "critic.share_prompts": False}
    assert_trains_like_transformers(tmp_path, uneven_steps(), settings)


def test_failed_and_fully_masked_samples_do_not_train(tmp_path, llama):
    steps = uneven_steps(groups=3)
    for rows in steps:
        rows[0]["reward"] = None
        for row in rows:
            if row["group"] == 1:
                row["loss_mask"] = [0] * len(row["response_ids"])
    # The bonus keeps a group's last survivor running, so that both trainers take the entropy of the same samples.
    settings = {"model.path": llama, "algorithm.entropy_coef": 0.01}
    metrics = assert_trains_like_transformers(tmp_path, steps, settings, ranks=3)
    assert [step["reward/failed"] for step in metrics] == [1, 1, 1]


def test_samples_without_advantage_are_skipped_and_still_count(tmp_path, llama):
    steps = uneven_steps()
    for number, rows in enumerate(steps):
        for row in rows:
            if row["group"] < 4 or number == 1:  # one replica gets no work, and in the second step neither does
                row["reward"] = 0.35
    settings = {"model.path": llama, "actor.lr": 3e-4, "rollout.replay_dir": tmp_path / "replay"}
    trainer = PlainTrainer(configure(tmp_path / "run", settings), len(steps))
    expected = [trainer.step(rows) for rows in steps]
    write_steps(tmp_path / "replay", steps)
    found = run_job(tmp_path / "run", settings, ranks=2)
    for ours, theirs in zip(found, expected, strict=True):
        for name in ("actor/grad_norm", "actor/pg_loss"):
            assert ours[name] == pytest.approx(theirs[name], rel=1e-4, abs=1e-6)
    # The gap is logged even when nothing trains, and Adam's momentum moved the weights in that step too.
    assert all(step["training/rollout_logprobs_diff_max"] < 1e-4 for step in found)
    lively = [row for row in steps[0] if row["group"] == 4]
    tokens = len(lively[0]["prompt_ids"]) + sum(len(row["response_ids"]) - 1 for row in lively)
    assert [step["perf/computed_tokens"] for step in found[:2]] == [tokens, 0]
    assert [step["perf/dp_imbalance"] for step in found[:2]] == [2, 1]
    # The update gives the old log-probs, unless nothing runs in it.
    assert ["timing_s/old_log_prob" in step for step in found] == [False, True, False]


def one_size(rewards):
    """A step whose groups cost the same. rewards: a list for each group."""
    pairs = [(group, reward) for group, some in enumerate(rewards) for reward in some]
    return [
        {"group": group, "prompt_ids": [5, 6, 7 + group], "response_ids": [10 + number] * 9, "reward": reward}
        for number, (group, reward) in enumerate(pairs)
    ]


def test_the_groups_that_run_are_balanced(tmp_path, llama):
    replay = write_steps(tmp_path / "replay", [one_size([(0, 1), (1, 1), (0, 1), (0, 0)])])
    (step,) = run_job(tmp_path / "run", {"model.path": llama, "rollout.replay_dir": replay}, ranks=2)
    assert (step["perf/dp_imbalance"], step["perf/computed_tokens"]) == (1, 2 * (3 + 2 * 8))


def test_groups_of_equal_scores_are_balanced_with_the_rest_under_a_length_penalty(tmp_path, llama):
    rows = one_size([(0, 1), (0, 1), (1, 1)])
    for row, length in zip(rows, [5, 6, 5, 6, 11, 12], strict=True):  # the last group costs as much as the others
        row["response_ids"] = row["response_ids"][:1] * length
    settings = {"model.path": llama, "rollout.replay_dir": write_steps(tmp_path / "replay", [rows])}
    (step,) = run_job(
        tmp_path / "run", settings | {"rollout.max_response_tokens": 12, "algorithm.overlong_buffer": 4}, 2
    )
    assert step["perf/computed_tokens"] == 48 and step["perf/dp_imbalance"] < 1.1


def round_differently_on_later_ranks():
    from rlmega.algorithms.advantages import ADVANTAGES

    grpo = ADVANTAGES["grpo"]
    ADVANTAGES["grpo"] = lambda *arguments: grpo(*arguments) + 1e-17 * torch.distributed.get_rank()


@pytest.mark.parametrize("axis", ["tp", "cp", "pp"])
def test_a_replicas_ranks_skip_the_same_samples_however_they_round(tmp_path, llama, axis):
    settings = {"model.path": llama, f"parallel.{axis}": 2, "actor.lr": 3e-4, "rollout.replay_dir": tmp_path / "replay"}
    rows = one_size([(0, 0.5, 1)])
    write_steps(tmp_path / "replay", [rows])
    expected = PlainTrainer(configure(tmp_path / "run", settings), 1).step(rows)
    (found,) = run_job(tmp_path / "run", settings, 2, round_differently_on_later_ranks, timeout=60)
    assert found["actor/grad_norm"] == pytest.approx(expected["actor/grad_norm"], rel=1e-4)
