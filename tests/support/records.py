"""What transformers says that a dumped row's sampling sets and routes should be."""

import torch
from streaming import StaleTrainer


@torch.no_grad()
def assert_sets_are_the_nucleus(model, row, top_p, top_k, temperature=1.0):
    """But for a token at the very edge, which rounding decides."""
    ids = torch.tensor([row["prompt_ids"] + row["response_ids"][:-1]])
    probs = (model(ids).logits[0, len(row["prompt_ids"]) - 1 :] / temperature).softmax(-1).double()
    mask = row.get("loss_mask") or [1] * len(probs)
    for own, found, flag in zip(probs, row["sampling_sets"], mask, strict=True):
        ranked = own.sort(descending=True).values
        before = (ranked.cumsum(0) - ranked)[:top_k]
        assert flag * (before < top_p - 1e-4).sum() <= len(found) <= flag * (before < top_p + 1e-4).sum()
        torch.testing.assert_close(own[found].sort(descending=True).values, ranked[: len(found)], rtol=1e-3, atol=0)


@torch.no_grad()
def routes_of(model, row):
    """[tokens - 1, layers with experts, top k]"""
    chosen = []
    experts = [module for name, module in model.named_modules() if name.endswith(".experts")]
    hooks = [each.register_forward_pre_hook(lambda _, given: chosen.append(given[1].sort().values)) for each in experts]
    model(torch.tensor([row["prompt_ids"] + row["response_ids"][:-1]]))
    for hook in hooks:
        hook.remove()
    return torch.stack(chosen, dim=1)


class RoutedTrainer(StaleTrainer):
    def named_logprobs(self, row):
        """An engine reads a cut response again through the experts that the new weights choose."""
        self.config.actor.replay_routing = False
        logprobs = super().named_logprobs(row)
        self.config.actor.replay_routing = True
        return logprobs


def assert_first_routes_are_kept(row, versions):
    """Each place has those of the weights that drew the first token after it. Returns whether that mattered."""
    under = {each: routes_of(versions[each], row) for each in set(row["versions"])}
    readers = row["versions"][:1] * (len(row["prompt_ids"]) - 1) + row["versions"]
    assert row["routes"] == [under[version][place].tolist() for place, version in enumerate(readers)]
    return row["routes"] != under[readers[-1]].tolist()
