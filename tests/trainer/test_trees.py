"""Episodes of several samples: one reward each, and every shared prefix computed once."""

import itertools

import pytest
import torch
from episodes import EpisodeTrainer, trie_size
from plain import assert_trains_like_transformers
from recipes import GRPO, PPO, layout, tiny
from tiny import tree_steps, write_steps

from rlmega.errors import InputError
from rlmega.kernels.attention import arrange_runs, packed_attention
from rlmega.rollout.dumps import read_step

ROOMY = {"actor.tokens_per_microbatch": 512}


@pytest.mark.parametrize(
    ("family", "settings", "ranks"),
    [
        ("qwen2", GRPO | layout(tp=2, cp=2) | ROOMY | {"algorithm.aggregation": "seq-mean-token-mean"}, 4),
        ("llama", PPO | layout(pp=2) | {"actor.tokens_per_microbatch": 64, "algorithm.updates_per_step": 2}, 2),
        ("qwen3_5_text", GRPO | layout(cp=2) | ROOMY | {"algorithm.advantage": "reinforce++"}, 2),
    ],
    ids=["tp-cp", "critic-pp-cut", "delta-nets"],
)
def test_random_trees_train_as_their_rows_would_alone(tmp_path, family, settings, ranks):
    steps = tree_steps()
    settings |= {"model.path": tiny(tmp_path, family)}
    metrics = assert_trains_like_transformers(tmp_path, steps, settings, ranks, trainer=EpisodeTrainer)
    for rows, step in zip(steps, metrics, strict=True):
        assert step["critic/score/mean"] == pytest.approx(sum({row["reward"] for row in rows}) / 9)
        if settings["actor.tokens_per_microbatch"] == 512:
            assert step["perf/computed_tokens"] == trie_size(rows) < 0.6 * step["perf/total_num_tokens"]


def test_many_short_branches_of_a_long_prompt_under_recomputation(tmp_path):
    rows = [{"response_ids": [200 + n, 5, 6], "reward": n % 3, "episode": n} for n in range(40)]
    steps = [[{"group": 0, "prompt_ids": list(range(100))} | row for row in rows]]
    settings = GRPO | ROOMY | {"model.path": tiny(tmp_path, "gpt_oss"), "actor.recompute": True}
    assert_trains_like_transformers(tmp_path, steps, settings, trainer=EpisodeTrainer)


def attention_bytes(branches, prompt=512):
    """Those kept for the backward pass, and the most that one turn copies."""
    keys = [[range(prompt)], *([range(prompt), range(prompt + 2 * n, prompt + 2 * n + 2)] for n in range(branches))]
    rows = prompt + 2 * branches
    turns = arrange_runs(torch.device("cpu"), [prompt] + [2] * branches, keys, rows)
    kept = {}

    def note(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        attended = packed_attention(*(torch.randn(rows, 1, 8, requires_grad=True) for _ in range(3)), turns)
    assert attended.requires_grad
    return sum(kept.values()) / rows, max(len(turn.listed().key_index) for turn in turns) / rows


def test_attentions_memory_for_a_token_does_not_grow_with_the_branches():
    for kept, copies in map(attention_bytes, (32, 256)):
        assert 0 < kept <= 3 * 8 * 4 and copies <= 8


def test_an_episode_has_one_reward(tmp_path):
    rows = [row for row in itertools.chain(*tree_steps(1, samples=(2,))) if row["group"] == 0]
    assert [len(sample.episode) for sample in read_step(write_steps(tmp_path, [rows]), 1, 1003)] == [2, 2, 2]
    rows[3]["reward"] = 7
    with pytest.raises(InputError, match=r"line 4: the rows of an episode share one reward"):
        read_step(write_steps(tmp_path, [rows]), 1, 1003)
