"""What `linear_logprobs` should return, from whole logits in float64."""

import torch

from rlmega.kernels import linear_logprobs, linear_loss_gradients

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def problem(tokens, width, words, dtype=torch.float32, spread=3.0, seed=0):
    """hidden, weight, labels, and the gradients that come back for the log-probs and the entropy."""
    torch.manual_seed(seed)
    with torch.device(DEVICE):
        hidden = torch.randn(tokens, width)
        weight = torch.randn(words, width) * spread / width**0.5
        return hidden.to(dtype), weight.to(dtype), torch.randint(words, (tokens,)), tuple(torch.randn(2, tokens))


def with_gradients(function, hidden, weight, labels, upstream, *arguments, **options):
    hidden = hidden.detach().requires_grad_()
    weight = weight.detach().requires_grad_()
    outputs = function(hidden, weight, labels, *arguments, **options)
    return *(output.detach() for output in outputs), *torch.autograd.grad(outputs, (hidden, weight), upstream)


def through_autograd(*arguments, **options):
    return with_gradients(linear_logprobs, *arguments, **options)


def in_one_pass(hidden, weight, labels, upstream, *arguments, **options):
    def loss(logprobs, entropy, span):
        return logprobs @ upstream[0][span] + entropy @ upstream[1][span]

    d_weight = torch.zeros(weight.shape, device=weight.device)
    return *linear_loss_gradients(hidden, weight, labels, loss, d_weight, *arguments, **options), d_weight


def exact(hidden, weight, labels, upstream, temperature=1.0):
    def whole(hidden, weight, labels):
        policy = torch.distributions.Categorical(logits=hidden @ weight.T / temperature, validate_args=False)
        return policy.log_prob(labels), policy.entropy()

    return with_gradients(whole, hidden.double(), weight.double(), labels, [each.double() for each in upstream])


def assert_close(found, expected, values=1e-4, gradients=1e-4):
    """Values by their largest error, and gradients by their error's norm over their own."""
    for ours, theirs in zip(found[:2], expected[:2], strict=True):
        torch.testing.assert_close(ours.double(), theirs, atol=values, rtol=0)
    for ours, theirs in zip(found[2:], expected[2:], strict=True):
        assert ours.shape == theirs.shape
        assert (ours - theirs).norm() <= gradients * theirs.norm() + 1e-5
