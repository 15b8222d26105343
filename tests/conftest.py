import gc
import os
import socket
import sys

sys.path.remove(os.path.dirname(__file__))  # or its folders would pass for the packages `kernels` and `megatron`
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
os.environ.setdefault("WANDB_MODE", "offline")

import pytest
import torch
from hypothesis import settings

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is first imported
else:  # the tests' references run on the CPU, whose tensors transformers would hand to fla's kernels
    from transformers.utils import import_utils

    import_utils.is_flash_linear_attention_available = lambda: False

pytest.register_assert_rewrite("plain", "exact", "records", "streaming")
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=100, database=None)
settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks all that the tests imported


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    from tiny import write_model

    return write_model(tmp_path_factory.mktemp("llama"), "llama", tie_word_embeddings=True)


@pytest.fixture(scope="session")
def qwen2(tmp_path_factory):
    from tiny import write_model

    return write_model(tmp_path_factory.mktemp("qwen2"), "qwen2", tie_word_embeddings=False)


@pytest.fixture
def port():
    """For a server that starts later. Bound and not listening, it is one that the kernel gives to no one else."""
    with socket.socket() as held:
        held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]


@pytest.fixture(autouse=True)
def own_secrets(monkeypatch):
    """A word that one test has withheld would be hidden in the next one's messages."""
    from rlmega.support import secrets

    monkeypatch.setattr(secrets, "_known", dict(secrets._known))
