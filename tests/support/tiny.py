"""Small random models of the real transformers classes, with a real tokenizer, and data for them."""

import copy
import itertools
import json
import random

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification, PreTrainedTokenizerFast

from rlmega.models import families

VOCABULARY = 1003  # odd, so that every layout pads it
BOS = "<s>"
EOS = "</s>"
END = "<|end|>"
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
# The `generation` tags are for transformers' own masks. rlmega does not read them.
CHATML = (
    "{{ bos_token }}{{ tools or '' }}{% for m in messages %}{{ m.role }}{{ '\n' }}{% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content }}{{ m.tool_calls }}</s>{% endgeneration %}{% else %}{{ m.content }}</s>{% endif %}"
    "{{ '\n' }}{% endfor %}{% if add_generation_prompt %}assistant{{ '\n' }}{% endif %}"
)
SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "initializer_range": 0.08,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": None,
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
WINDOWS = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"] * 2}
DELTA_NETS = {
    "head_dim": 32,
    "layer_types": ["linear_attention", "linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
}
STEERED = {"moe_intermediate_size": 32, "n_routed_experts": 8, "num_experts_per_tok": 3, "routed_scaling_factor": 1.8}
# Settings for `write_model(folder, model_type, **settings)`.
FAMILIES = {
    "llama": {"tie_word_embeddings": True},
    "mistral": {"head_dim": 24, "sliding_window": 512},
    "qwen2": {"tie_word_embeddings": False},
    "qwen3": {"head_dim": 32, "tie_word_embeddings": True},
    "qwen2_moe": EXPERTS | {"shared_expert_intermediate_size": 48, "mlp_only_layers": [1]},
    "qwen3_moe": EXPERTS | {"head_dim": 32, "norm_topk_prob": True},
    "mixtral": {"num_local_experts": 4, "intermediate_size": 32},
    "deepseek_v3": {
        "num_key_value_heads": 4,
        "q_lora_rank": 48,
        "kv_lora_rank": 32,
        "qk_nope_head_dim": 16,
        "qk_rope_head_dim": 16,
        "v_head_dim": 24,
        "first_k_dense_replace": 1,
        "moe_intermediate_size": 32,
        "n_routed_experts": 16,
        "num_experts_per_tok": 3,
        "n_group": 4,
        "topk_group": 2,
        "rms_norm_eps": 1e-5,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 10000.0,
            "factor": 8.0,
            "original_max_position_embeddings": 128,
            "mscale": 1.0,
            "mscale_all_dim": 0.7,
        },
    },
    "qwen3_5_text": DELTA_NETS | {"tie_word_embeddings": True},
    "qwen3_5_moe_text": DELTA_NETS | EXPERTS | {"shared_expert_intermediate_size": 48},
    "glm4_moe": STEERED | {"head_dim": 32, "attention_bias": True, "use_qk_norm": True},
    "glm4_moe_lite": STEERED
    | {"num_key_value_heads": 4, "q_lora_rank": 48, "kv_lora_rank": 32}
    | {"qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 24},
    "gpt_oss": WINDOWS | {"head_dim": 16, "num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 32},
    "gemma3_text": WINDOWS
    | {"head_dim": 32, "query_pre_attn_scalar": 20, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    "olmo3": WINDOWS,
    "smollm3": {"no_rope_layer_interval": 2},
}


def tokenizer():
    """Byte-level BPE. Its pairs of letters give many id sequences that decoding and encoding would change."""
    letters = "abcdefghijklmnopqrstuvwxyz0123456789"
    tokens = [BOS, EOS, END, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    merges = [(a, b) for a in letters for b in letters][: VOCABULARY - len(tokens)]
    vocabulary = {token: index for index, token in enumerate(tokens + [a + b for a, b in merges])}
    core = Tokenizer(models.BPE(vocabulary, merges))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.post_processor = processors.TemplateProcessing(single=f"{BOS} $A", special_tokens=[(BOS, 0)])
    return PreTrainedTokenizerFast(
        tokenizer_object=core,
        bos_token=BOS,
        eos_token=EOS,
        pad_token=EOS,
        additional_special_tokens=[END],
        chat_template=TEMPLATE,
    )


def write_model(folder, model_type="llama", **settings):
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **SHAPE | copy.deepcopy(settings))
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    for tensor in model.state_dict().values():
        if tensor.dim() == 1:  # norms and biases start constant, which would hide a mix-up among them
            tensor += 0.1 * torch.randn_like(tensor)
    enliven(model)
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


def enliven(model):
    """As they start, a delta net forgets within a token, and gpt-oss's biases are 0 and never reach its clamp."""
    for name, tensor in model.state_dict().items():
        if name.endswith("A_log"):
            tensor.uniform_(-5, 0)
        if name.endswith("proj_bias"):
            tensor.normal_(std=3 if "gate_up" in name else 0.1)


def divisible(model_type, **settings):
    """What a model with that config asks of a layout."""
    return families.FAMILIES[model_type](AutoConfig.for_model(model_type, **settings)).divisible()


def write_jsonl(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def prompt_rows(count, source="sums"):
    return [
        {
            "prompt": [{"role": "user", "content": f"What is {index} + {7 * index}?"}],
            "data_source": source,
            "reward_model": {"ground_truth": str(8 * index)},
            "extra_info": {"index": index},
        }
        for index in range(count)
    ]


def uneven_steps(steps=3, groups=5, lengths=(1, 2, 7, 13, 30), seed=0):
    """Rollout rows in groups of different sizes, with holes in some masks, shuffled within each step."""
    rng = random.Random(seed)

    def ids(count):
        return [rng.randrange(VOCABULARY) for _ in range(count)]

    def step():
        rows = []
        for group in range(groups):
            prompt = ids(rng.choice((1, 4, 9, 17)))
            for _ in range(rng.choice((2, 3, 4))):
                response = ids(rng.choice(lengths))
                rows.append({"group": group, "prompt_ids": prompt, "response_ids": response, "reward": rng.random()})
                if rng.random() < 0.3:
                    rows[-1]["loss_mask"] = [int(rng.random() < 0.6) for _ in response[1:]] + [1]
        rng.shuffle(rows)
        return rows

    return [step() for _ in range(steps)]


def write_steps(folder, steps):
    for number, rows in enumerate(steps, 1):
        write_jsonl(folder / f"step_{number}.jsonl", rows)
    return folder


def chat(*texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


CLASSIFIER_TEMPLATE = "{% for m in messages %}[{{ m.role | upper }}] {{ m.content }}</s>{% endfor %}"


def classifier(folder, family="qwen3", **settings):
    """With another template and vocabulary than the actor's."""
    torch.manual_seed(1)
    own = tokenizer()
    own.add_tokens(["What is"])
    own.chat_template = CLASSIFIER_TEMPLATE
    own.save_pretrained(folder)
    settings = SHAPE | FAMILIES[family] | {"num_labels": 1, "vocab_size": len(own)} | settings
    AutoModelForSequenceClassification.from_config(AutoConfig.for_model(family, **settings)).save_pretrained(folder)
    return folder


def tree_steps(steps=2, groups=3, episodes=3, samples=(1, 2, 4), seed=0):
    """Rows whose prompts go on from any place in an earlier row of their group. Some turns have a reward."""
    rng = random.Random(seed)

    def ids(counts):
        return [rng.randrange(VOCABULARY) for _ in range(rng.choice(counts))]

    def group(number):
        earlier = [ids((6, 20))]
        for episode in range(episodes):
            common = {"group": number, "episode": episode, "reward": rng.random()}
            for _ in range(rng.choice(samples)):
                other = rng.choice(earlier)
                row = {"prompt_ids": other[: rng.randint(3, len(other))] + ids((0, 4)), "response_ids": ids((1, 3, 9))}
                earlier.append(row["prompt_ids"] + row["response_ids"])
                yield common | row | {"turn_rewards": [rng.choice((0, 0, 0.3)) for _ in row["response_ids"]]}

    return [[row for number in range(groups) for row in group(number)] for _ in range(steps)]


def with_sets(steps):
    """Some rows have none, and some tokens."""
    rng = random.Random(0)
    for row in itertools.chain(*steps):
        sets = [list({token, *rng.sample(range(VOCABULARY), rng.choice((0, 1, 7)))}) for token in row["response_ids"]]
        if row["group"]:
            row["sampling_sets"] = [ids if row["group"] > 1 or rng.random() < 0.7 else [] for ids in sets]
    return steps
