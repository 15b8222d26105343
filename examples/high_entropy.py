"""Trains on the fifth of a step's tokens with the highest entropy, as in "Beyond the 80/20 Rule" (Wang et al., 2025).

rlmega run examples/high_entropy.py --config FILE [--nproc N] [custom.share=0.2]
"""

import math

import rlmega

config = rlmega.parse_config()
share = config.custom.get("share", 0.2)
policy_loss = rlmega.PolicyLoss(config)


def loss(span):
    return policy_loss(span).value * span["weight"]


with rlmega.open_run(config, models=["actor", "reference"] if policy_loss.needs_reference else ["actor"]) as run:
    for _ in run.steps():
        batch = run.collect()
        if not batch.total_samples:
            continue
        if policy_loss.needs_reference:
            batch["ref"] = run.reference.logprobs(batch)
        before = run.actor.forward(batch)
        if "old_logprobs" not in batch:  # stale samples bring the engine's
            batch["old_logprobs"] = before.logprobs
        rlmega.add_advantages(batch, config)

        entropies = run.gather(before.entropy)  # of the whole step, so every layout keeps the same tokens
        threshold = entropies.topk(math.ceil(round(share * len(entropies), 6))).values[-1]
        kept = (before.entropy >= threshold).float()
        batch["weight"] = kept / batch.mean(kept)  # the mean over all tokens becomes one over those kept
        run.log({"actor/entropy_threshold": threshold})
        run.actor.update(batch, loss)
