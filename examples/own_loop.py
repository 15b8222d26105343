"""GRPO as a loop of your own: rlmega run examples/own_loop.py --config FILE [--nproc N], or under torchrun."""

import rlmega

config = rlmega.parse_config()
algorithm = config.algorithm
importance = config.importance


def advantages(batch):
    """Each sample's score against its group's mean and deviation, for each of its tokens."""
    centred = batch.scores - batch.per_group(batch.scores, "mean")
    if algorithm.normalize_std:
        others = batch.per_group(batch.scores.new_ones(len(centred))) - 1
        centred /= (batch.per_group(centred**2) / others.clamp(min=1)).sqrt() + 1e-6
    return centred.float()[batch.sample]


def loss(span):
    """The clipped objective, the entropy bonus and the KL to the reference, for each token of a span."""
    ratio = (span.logprobs - span["old_logprobs"]).exp()
    clipped = ratio.clamp(1 - algorithm.clip_low, 1 + algorithm.clip_high)
    losses = -(ratio * span["advantages"]).minimum(clipped * span["advantages"])
    if importance.mode != "none":  # other weights drew the tokens, and the ratio is against the trainer's
        losses = losses * (span["old_logprobs"] - span["rollout_logprobs"]).exp().clamp(importance.low, importance.high)
    if algorithm.entropy_coef:
        losses = losses - algorithm.entropy_coef * span.entropy
    if algorithm.kl_loss_coef:
        kl = rlmega.kl_estimate(algorithm.kl_loss_estimator, span.full_logprobs, span["ref"])
        losses = losses + algorithm.kl_loss_coef * kl
    return losses


with rlmega.open_run(config, models=["actor", "reference"] if algorithm.kl_loss_coef else ["actor"]) as run:
    for _ in run.steps():  # resumes, and after each pass saves, syncs the weights, validates and logs
        batch = run.collect()
        if algorithm.kl_loss_coef:
            batch["ref"] = run.reference.logprobs(batch)
        if "old_logprobs" not in batch:  # stale samples bring the engine's
            batch["old_logprobs"] = run.actor.logprobs(batch)
        batch["advantages"] = advantages(batch)
        run.actor.update(batch, loss)
