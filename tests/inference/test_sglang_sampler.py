"""The kernel that draws SGLang's tokens on a GPU. Without one it runs in Triton's interpreter."""

import pytest
import torch

from rlmega.inference.sglang_sampler import draw

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.mark.parametrize("vocabulary", [7, 4096, 9001])
def test_the_logprob_is_the_drawn_tokens_after_temperature(vocabulary):
    torch.manual_seed(0)
    logits = (8 * torch.randn(12, vocabulary + 5, device=DEVICE))[:, :vocabulary]
    logits[::2, :-1] = -torch.inf
    temperatures = torch.linspace(0.3, 2, 12, device=DEVICE)[:, None]
    tokens, logprobs = draw(logits, temperatures)
    expected = (logits.double() / temperatures).log_softmax(-1).gather(1, tokens.long()[:, None])[:, 0]
    assert logprobs.tolist() == pytest.approx(expected.tolist(), abs=1e-4)
    assert tokens[::2].tolist() == [vocabulary - 1] * 6


def test_tokens_come_as_often_as_their_probabilities_say():
    torch.manual_seed(0)
    rows = 100_000 if DEVICE == "cuda" else 400
    likely = torch.tensor([0, 17, 4095, 4096, 8200, 8201], device=DEVICE)
    logits = torch.full((8202,), -40.0, device=DEVICE)
    logits[likely] = torch.tensor([0.0, 0.5, -0.5, 1.0, 0.3, -0.2], device=DEVICE)
    tokens, _ = draw(logits.expand(rows, -1), torch.full((rows, 1), 0.7, device=DEVICE))
    counts = (tokens[:, None] == likely).sum(0)
    expected = (logits[likely].double() / 0.7).softmax(0) * rows
    assert ((counts - expected) ** 2 / expected).sum() < 20.5  # chi-square of 5 degrees, at p = 0.001
