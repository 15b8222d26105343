"""The plain trainer for rows that name their episodes. It runs each row alone, and joins the results."""

import itertools

import torch
from plain import PlainTrainer


class EpisodeTrainer(PlainTrainer):
    """It writes log-probs into rows that have none, and checks those of the others."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        if self.critic:
            one = self.critic.forward
            self.critic.forward = lambda episode: torch.cat([one(row) for row in episode["rows"]])

    def step(self, rows):
        with torch.no_grad():
            for row in rows:
                ours = super().distribution(self.actor, row)[0] * _mask(row)
                torch.testing.assert_close(
                    torch.tensor(row.setdefault("logprobs", ours.tolist())), ours, atol=1e-4, rtol=0
                )
        keyed = itertools.groupby(rows, key=lambda row: (row["group"], row["episode"]))
        return super().step([_joined(list(own)) for _, own in keyed])

    def distribution(self, model, episode, whole=False):
        parts = [super(EpisodeTrainer, self).distribution(model, row, whole) for row in episode["rows"]]
        return tuple(torch.cat(each) for each in zip(*parts, strict=True))


def trie_size(rows):
    fed = [(row["group"], row["prompt_ids"] + row["response_ids"][:-1]) for row in rows]
    return len({(group, *ids[: end + 1]) for group, ids in fed for end in range(len(ids))})


def _mask(row):
    return torch.tensor(row.get("loss_mask") or [1] * len(row["response_ids"]))


def _joined(rows):
    def each_token(name, default):
        return [value for row in rows for value in row.get(name) or [default] * len(row["response_ids"])]

    tokens = {
        name: each_token(name, default)
        for name, default in (("response_ids", 0), ("loss_mask", 1), ("turn_rewards", 0))
    }
    return {"rows": rows, "group": rows[0]["group"], "reward": rows[0]["reward"], **tokens}
