"""A job of a real size without its downloads: random weights at a model's shape, and prompts of an exact length.

python -m benchmarks.workload FOLDER --shape 1.5b
"""

import argparse
import random
from pathlib import Path

import pyarrow
import pyarrow.parquet
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen2Config

_SIZES = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "vocab_size")
SHAPES = {"1.5b": (1536, 8960, 12, 2, 151936), "7b": (3584, 18944, 28, 4, 152064)}  # Qwen2.5-1.5B and Qwen2-7B
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"  # decoding skips the ids that it lacks


def write(folder: Path, shape: str, prompt_tokens: int, tokenizer_name: str = TOKENIZER) -> None:
    """Writes `folder`/model and `folder`/prompts.parquet."""
    sizes = dict(zip(_SIZES, SHAPES[shape], strict=True))
    config = Qwen2Config(**sizes, num_hidden_layers=28, tie_word_embeddings=shape != "7b", eos_token_id=2)
    torch.manual_seed(0)
    with torch.device("cuda"):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder / "model")
    torch.cuda.empty_cache()
    AutoTokenizer.from_pretrained(tokenizer_name).save_pretrained(folder / "model")
    write_prompts(folder, prompt_tokens)


def write_prompts(folder: Path, tokens: int) -> None:
    tokenizer, rng = AutoTokenizer.from_pretrained(folder / "model"), random.Random(0)

    def digits(count: int) -> list[dict[str, str]]:
        """Each is a token of its own."""
        return [{"role": "user", "content": "".join(rng.choices("0123456789", k=count))}]

    def length(messages: list[dict[str, str]]) -> int:
        return len(tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"])

    prompts = [digits(tokens + 1 - length(digits(1))) for _ in range(256)]
    assert {length(prompt) for prompt in prompts} == {tokens}
    rest = {"data_source": "digits", "reward_model": {"ground_truth": ""}}
    rows = [{"prompt": prompt, "extra_info": {"index": index}, **rest} for index, prompt in enumerate(prompts)]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), folder / "prompts.parquet")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--shape", choices=SHAPES, default="1.5b")
    parser.add_argument("--prompt-tokens", type=int, default=1024)
    parser.add_argument("--tokenizer", default=TOKENIZER)
    options = parser.parse_args()
    write(options.folder, options.shape, options.prompt_tokens, options.tokenizer)
