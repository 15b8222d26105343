"""A job of a real size without its downloads: random weights at a model's shape, and prompts of an exact length.

python -m benchmarks.workload FOLDER --shape 1.5b
"""

import argparse
import random
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"  # decoding skips the ids that it lacks
TAIL_MEAN = 1000


def _shape(layers: int, hidden: int, inner: int, heads: int, kv_heads: int, **rest: Any) -> dict[str, Any]:
    sizes = {"num_hidden_layers": layers, "hidden_size": hidden, "intermediate_size": inner, "vocab_size": 151936}
    attention = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "max_position_embeddings": 32768}
    return {"model_type": "qwen2", "tie_word_embeddings": True, "eos_token_id": 2, **sizes, **attention, **rest}


_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True}
_DELTA_NETS = {"model_type": "qwen3_5_text", "head_dim": 256, "linear_num_key_heads": 16, "linear_num_value_heads": 16}
SHAPES = {
    "small": _shape(4, 896, 4864, 14, 2),  # for many quick steps
    "0.5b": _shape(24, 896, 4864, 14, 2),  # Qwen2.5
    "1.5b": _shape(28, 1536, 8960, 12, 2),
    "3b": _shape(36, 2048, 11008, 16, 2),
    "7b": _shape(28, 3584, 18944, 28, 4, vocab_size=152064, tie_word_embeddings=False),
    "delta-2b": _shape(24, 2048, 6144, 8, 2, vocab_size=248320, **_DELTA_NETS),  # Qwen3.5
    # 3 of Qwen3-30B-A3B's 48 layers
    "moe": _shape(3, 2048, 6144, 32, 4, model_type="qwen3_moe", head_dim=128, tie_word_embeddings=False, **_EXPERTS),
}


def write(folder: Path, shape: str, prompt_tokens: int, tokenizer_name: str = TOKENIZER, tail: int = 0) -> None:
    """Writes `folder`/model, and the prompts with their length beside it.

    With `tail`, one token in that many ends a response, so lengths are exponential for any trainer.
    """
    config = AutoConfig.for_model(**SHAPES[shape])
    if tail:
        config.eos_token_id = [2, *range(60000, 60000 + config.vocab_size // tail)]
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder / "model")
    torch.cuda.empty_cache()
    AutoTokenizer.from_pretrained(tokenizer_name).save_pretrained(folder / "model")
    write_prompts(folder, prompt_tokens)


def write_prompts(folder: Path, tokens: int) -> None:
    tokenizer = AutoTokenizer.from_pretrained(folder / "model")
    rng = random.Random(0)

    def digits(count: int) -> list[dict[str, str]]:
        """Each is a token of its own."""
        return [{"role": "user", "content": "".join(rng.choices("0123456789", k=count))}]

    def length(messages: list[dict[str, str]]) -> int:
        return len(tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"])

    prompts = [digits(tokens + 1 - length(digits(1))) for _ in range(1024)]
    assert {length(prompt) for prompt in prompts} == {tokens}
    rest = {"data_source": "digits", "reward_model": {"ground_truth": ""}}
    rows = [{"prompt": prompt, "extra_info": {"index": index}, **rest} for index, prompt in enumerate(prompts)]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), folder / "prompts.parquet")
    (folder / "prompt_tokens.txt").write_text(f"{tokens}\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--shape", choices=SHAPES, default="1.5b")
    parser.add_argument("--prompt-tokens", type=int, default=1024)
    parser.add_argument("--tokenizer", default=TOKENIZER)
    parser.add_argument("--tail", type=int, nargs="?", const=TAIL_MEAN, default=0, help="the responses' mean length")
    options = parser.parse_args()
    write(options.folder, options.shape, options.prompt_tokens, options.tokenizer, options.tail)
