"""Small random vision-language models of the real classes, drawn images, and the plain trainer with eyes."""

import copy
import io
import json
import random
from pathlib import Path

import numpy as np
import PIL.Image
import PIL.ImageDraw
import pyarrow.parquet
import tiny
import torch
from plain import PlainTrainer, _adamw, _at_loss_tokens
from safetensors.torch import load_file, save_file
from saving import SCORER
from transformers import AutoConfig, AutoModelForImageTextToText, Qwen2VLImageProcessorPil

MARKS = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"]
START, PAD, STOP, VIDEO = range(tiny.VOCABULARY, tiny.VOCABULARY + 4)
TOWERS = {
    "qwen2_vl": {"embed_dim": 32, "hidden_size": 64, "mlp_ratio": 2},
    # Windows of 2 x 2 tokens, so that most images have several, and some partial ones.
    "qwen2_5_vl": {
        "hidden_size": 32,
        "intermediate_size": 44,  # no multiple of 8, like the published 3,420, so SGLang pads it
        "out_hidden_size": 64,
        "window_size": 56,
        "fullatt_block_indexes": [1],
    },
}
QWEN3_TOWER = {"depth": 3, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "out_hidden_size": 64}
QWEN3_TOWER |= {"patch_size": 14, "num_position_embeddings": 36, "initializer_range": 0.08}
FEEDS = {"deepstack_visual_indexes": [0, 1, 2]}
QWEN3 = {  # the text model's settings, and the tower's
    "qwen3_vl": ({"head_dim": 32}, FEEDS),
    "qwen3_vl_moe": (tiny.EXPERTS | {"head_dim": 32, "moe_intermediate_size": 48}, FEEDS),
    "qwen3_5": (tiny.DELTA_NETS, {}),
    "qwen3_5_moe": (tiny.FAMILIES["qwen3_5_moe_text"], {}),
}
PROCESSOR = {  # as published
    "min_pixels": 3136,
    "max_pixels": 12845056,
    "patch_size": 14,
    "temporal_patch_size": 2,
    "merge_size": 2,
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
    "image_processor_type": "Qwen2VLImageProcessor",
}


def write_model(folder, family, published=True, tokenizer=None, vision=None, sections=(2, 3, 3), **text):
    """With `published`, the files are spelled as on the hub. Otherwise, as transformers holds them in memory."""
    torch.manual_seed(0)
    tokenizer = tokenizer or tiny.tokenizer()
    tokenizer.add_tokens(MARKS, special_tokens=True)
    text = tiny.SHAPE | {"vocab_size": len(tokenizer) + 2, "rms_norm_eps": 1e-6, "rope_theta": 100.0} | text
    flat = text | {
        "model_type": family,
        "rope_scaling": {"type": "mrope", "mrope_section": list(sections)},
        "tie_word_embeddings": family == "qwen2_5_vl",
        "vision_config": TOWERS[family]
        | {"in_chans": 3, "depth": 2, "num_heads": 2, "initializer_range": 0.08}
        | (vision or {}),
    }
    keys = ["vision_start_token_id", "image_token_id", "vision_end_token_id", "video_token_id"]
    flat |= dict(zip(keys, tokenizer.convert_tokens_to_ids(MARKS), strict=True))
    model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(**copy.deepcopy(flat)), dtype=torch.float32)
    for tensor in model.state_dict().values():
        if tensor.dim() == 1:
            tensor += 0.1 * torch.randn_like(tensor)
    model.save_pretrained(folder, save_original_format=False)
    tokenizer.save_pretrained(folder)
    name = type(model).__name__
    settings = PROCESSOR | {"processor_class": name.replace("ForConditionalGeneration", "Processor")}
    if published:
        save_file(as_published(load_file(folder / "model.safetensors")), folder / "model.safetensors", {"format": "pt"})
        (folder / "config.json").write_text(json.dumps(flat | {"architectures": [name], "torch_dtype": "float32"}))
        (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    else:
        size = {"shortest_edge": settings.pop("min_pixels"), "longest_edge": settings.pop("max_pixels")}
        nested = {"processor_class": settings.pop("processor_class"), "image_processor": settings | {"size": size}}
        nested["video_processor"] = {"video_processor_type": "Qwen2VLVideoProcessor", "size": size}
        (folder / "processor_config.json").write_text(json.dumps(nested))
    return folder


def write_qwen3(folder, family, vision=None, **text):
    """The families whose files are as transformers 5 saves them."""
    torch.manual_seed(0)
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(MARKS, special_tokens=True)
    own, tower = copy.deepcopy(QWEN3[family])
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [6, 5, 5], "mrope_interleaved": True}
    if "3_5" in family:
        rope |= {"mrope_section": [3, 3, 2], "partial_rotary_factor": 0.5}
    config = AutoConfig.for_model(
        family,
        text_config=tiny.SHAPE | own | {"vocab_size": len(tokenizer) + 2, "rope_parameters": rope} | text,
        vision_config=QWEN3_TOWER | tower | (vision or {}),
        tie_word_embeddings=not family.endswith("moe"),
        vision_start_token_id=START,
        image_token_id=PAD,
        vision_end_token_id=STOP,
        video_token_id=VIDEO,
    )
    _save_randomised(AutoModelForImageTextToText.from_config(config, dtype=torch.float32), tokenizer, folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(PROCESSOR | {"processor_class": "Qwen3VLProcessor"}))
    video = PROCESSOR | {"video_processor_type": "Qwen3VLVideoProcessor"}
    (folder / "video_preprocessor_config.json").write_text(json.dumps(video))
    return folder


def write_gemma3(folder):
    torch.manual_seed(0)
    tower = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = AutoConfig.for_model(
        "gemma3",
        text_config=copy.deepcopy(tiny.SHAPE | tiny.FAMILIES["gemma3_text"]),
        vision_config=tower | {"image_size": 28, "patch_size": 14},
        mm_tokens_per_image=4,
    )
    _save_randomised(AutoModelForImageTextToText.from_config(config, dtype=torch.float32), tiny.tokenizer(), folder)
    return folder


def _save_randomised(model, tokenizer, folder):
    for tensor in model.state_dict().values():
        if tensor.dim() == 1:
            tensor += 0.1 * torch.randn_like(tensor)
    tiny.enliven(model)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def as_transformers4_saves(folder):
    """A published config.json as a fine-tune has it: the text model's keys at both levels, but for the tie."""
    flat = json.loads((folder / "config.json").read_text())
    text = {key: value for key, value in flat.items() if key != "vision_config"}
    text |= {"model_type": f"{flat['model_type']}_text", "image_token_id": None, "video_token_id": None}
    del flat["tie_word_embeddings"]
    (folder / "config.json").write_text(json.dumps(flat | {"text_config": text}))
    return folder


def as_published(tensors):
    return {n.replace("model.visual", "visual").replace(".language_model", ""): t for n, t in tensors.items()}


def load_model(folder):
    return AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def encoded(picture, kind="PNG", **options):
    buffer = io.BytesIO()
    picture.save(buffer, kind, **options)
    return buffer.getvalue()


def noise(rng, height, width):
    pixels = np.random.default_rng(rng.getrandbits(32)).integers(0, 256, (height, width, 3), np.uint8)
    return PIL.Image.fromarray(pixels)


def shape(rng, colour, height=56, width=56):
    """A disc or a square of any size and place, on grey."""
    picture = PIL.Image.new("RGB", (width, height), "grey")
    size = rng.randrange(30, 50)
    left = rng.randrange(width - size)
    top = rng.randrange(height - size)
    pen = PIL.ImageDraw.Draw(picture)
    rng.choice((pen.ellipse, pen.rectangle))((left, top, left + size, top + size), colour)
    return picture


def question(text, images, truth="7"):
    return {
        "prompt": [{"role": "user", "content": text}],
        "images": images,
        "data_source": "geo3k",
        "reward_model": {"ground_truth": truth},
    }


def write_parquet(path, rows):
    """With images as the datasets library writes them."""
    rows = [row | {"images": [{"bytes": data, "path": None} for data in row["images"]]} for row in rows]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    return path


def live_settings(folder, model):
    """Two rows differ only in their pixels, one has two images, one has none, and no size is a multiple of 28."""
    rng = random.Random(0)
    rows = [
        question("<image>What is it?", [encoded(noise(rng, 90, 120))]),
        question("<image>What is it?", [encoded(noise(rng, 90, 120))]),
        question("Is <image> like <image>?", [encoded(noise(rng, 300, 130), "JPEG"), encoded(noise(rng, 20, 30))]),
        question("What is 3 + 4?", []),
    ]
    (folder / "reward.py").write_text(SCORER)
    return {
        "model.path": model,
        "data.train_files": write_parquet(folder / "train.parquet", rows),
        "data.prompts_per_step": 4,
        "data.max_prompt_tokens": 80,
        "data.max_image_pixels": 24 * 28 * 28,
        "rollout.samples_per_prompt": 3,
        "rollout.max_response_tokens": 5,
        "rollout.dump": True,
        "reward.function": f"{folder}/reward.py:score",
        "reward.workers": 1,
        "algorithm.entropy_coef": 0.01,  # so that every sample runs
        "actor.lr": 1e-3,
        "trainer.steps": 2,
    }


def image_steps(folder, grids, steps=2):
    """Rollout rows, with their images written into `folder`. `grids` has each group's (rows, columns) of tokens."""
    rng = random.Random(0)
    (folder / "images").mkdir(parents=True)
    made = tiny.uneven_steps(steps, len(grids), lengths=(1, 2, 7, 13))
    for number, rows in enumerate(made):
        for group, sizes in enumerate(grids):
            prompt = [5]
            images = []
            for index, (height, width) in enumerate(sizes):
                file = f"images/{number}_{group}_{index}.png"
                noise(rng, 28 * height, 28 * width).save(folder / file)
                images.append({"file": file, "start": len(prompt) + 1, "rows": height, "columns": width})
                prompt += [START, *[PAD] * (height * width), STOP, 7 + index]
            for row in rows:
                if row["group"] == group and images:
                    row |= {"prompt_ids": prompt, "images": images}
    return made


def model_inputs(row, folder, processor):
    """transformers finds the images' places and positions for itself."""
    ids = torch.tensor([row["prompt_ids"] + row["response_ids"][:-1]])
    if not row.get("images"):
        return {"input_ids": ids}
    pixels = processor([PIL.Image.open(folder / image["file"]) for image in row["images"]], return_tensors="pt")
    return {"input_ids": ids, "mm_token_type_ids": (ids == PAD).int(), **pixels}


class SeeingCritic(torch.nn.Module):
    def __init__(self, path, inputs):
        super().__init__()
        self.body = load_model(path).model
        self.score = torch.nn.Linear(64, 1)
        self.inputs = inputs
        torch.nn.init.zeros_(self.score.weight)
        torch.nn.init.zeros_(self.score.bias)

    def forward(self, row):
        return _at_loss_tokens(self.score(self.body(**self.inputs(row)).last_hidden_state)[0, :, 0], row)


class SeeingTrainer(PlainTrainer):
    def __init__(self, config, steps, folder=None):
        self.config, self.steps, self.done, self.kl_coef = config, steps, 0, config.algorithm.kl_reward_coef
        self.folder = folder or Path(config.rollout.replay_dir)
        self.processor = Qwen2VLImageProcessorPil.from_pretrained(config.model.path)
        self.actor = load_model(config.model.path)
        self.reference = load_model(config.model.path)
        self.critic = None
        self.actor.model.visual.requires_grad_(not config.actor.freeze_vision_tower)
        self.optimizers = {"actor": _adamw(self.actor, config.actor)}
        if config.has_critic:
            self.critic = SeeingCritic(config.model.path, self.inputs)
            self.critic.body.visual.requires_grad_(not config.critic.freeze_vision_tower)
            self.optimizers["critic"] = _adamw(self.critic, config.critic)

    def inputs(self, row):
        return model_inputs(row, self.folder, self.processor)

    def distribution(self, model, row):
        policy = torch.distributions.Categorical(logits=self.logits(model, row))
        return policy.log_prob(torch.tensor(row["response_ids"])), policy.entropy()

    def logits(self, model, row):
        """transformers would take a drawn image token for a part of the image, which then gets another id."""
        inputs = self.inputs(row)
        ids = inputs["input_ids"]
        model.config.image_token_id = PAD
        if "pixel_values" in inputs and PAD in row["response_ids"]:
            model.config.image_token_id = min(set(range(PAD)) - set(ids[0].tolist()))
            inputs["mm_token_type_ids"][:, len(row["prompt_ids"]) :] = 0
            inputs["input_ids"] = ids.masked_fill(inputs["mm_token_type_ids"] == 1, model.config.image_token_id)
        return model(**inputs).logits[0, len(row["prompt_ids"]) - 1 :] / self.config.rollout.temperature
