"""Rows with images: the forms that they take, what the model gets of them, and what is refused before training."""

import base64
import random
import re

import PIL.Image
import pytest
import tiny
import torch
from ranks import configure
from saving import command
from seeing import PAD, encoded, image_steps, noise, question, write_model, write_parquet
from tiny import classifier, write_jsonl, write_steps
from transformers import AutoTokenizer, Qwen2VLImageProcessorPil

from rlmega.config.load import load_config
from rlmega.data.images import load_images
from rlmega.distributed.launch import Placement
from rlmega.errors import InputError
from rlmega.models.pixels import decode, patches
from rlmega.rewards.scorers import geo3k
from rlmega.trainer import sft_preflight
from rlmega.trainer.preflight import preflight

PICTURE = noise(random.Random(0), 90, 120)  # 3 x 4 tokens
PNG = encoded(PICTURE)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"), "qwen2_5_vl")


def prompts_of(file, model, **settings):
    common = {"model.path": model, "data.train_files": file, "data.prompts_per_step": 1, "rollout.backend": "embedded"}
    return preflight(configure(file.parent / "run", common | settings), Placement()).train


def pixels_of(prompt):
    return [decode(image) for image in load_images(prompt.row.place, prompt.row.images, prompt.image_spans)]


@pytest.mark.parametrize("limit", [4 * 28 * 28, 20 * 28 * 28, 10**9])
def test_ids_and_pixels_are_those_of_transformers_processor(tmp_path, model, limit):
    rng = random.Random(limit)
    pictures = [noise(rng, rng.randrange(8, 300), rng.randrange(8, 300)) for _ in range(6)]
    pictures += [PICTURE.convert("L"), PICTURE.convert("P"), PICTURE.resize((12, 9))]
    file = write_parquet(tmp_path / "rows.parquet", [question("<image>, " * 9, list(map(encoded, pictures)))])
    (prompt,) = prompts_of(file, model, **{"data.max_image_pixels": limit, "data.max_prompt_tokens": 900})

    processor = Qwen2VLImageProcessorPil.from_pretrained(model)
    expected = processor(pictures, min_pixels=3136, max_pixels=limit, return_tensors="pt")
    values, grids = patches(pixels_of(prompt), processor, torch.device("cpu"))
    assert torch.equal(grids, expected["image_grid_thw"])
    torch.testing.assert_close(values, expected["pixel_values"], atol=1e-6, rtol=0)
    text = "".join(f"<|vision_start|>{'<|image_pad|>' * int(grid.prod() // 4)}<|vision_end|>, " for grid in grids)
    messages = [{"role": "user", "content": text}]
    tokenizer = AutoTokenizer.from_pretrained(model)
    assert prompt.ids == tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    covered = [span.start + offset for span in prompt.image_spans for offset in range(span.rows * span.columns)]
    assert covered == [place for place, token in enumerate(prompt.ids) if token == PAD]


def test_every_form_of_an_image_gives_the_same_pixels(tmp_path, model):
    (tmp_path / "a, b.png").write_bytes(PNG)
    turned = PIL.Image.Exif()
    turned[0x0112] = 6  # as a phone saves a photo that was taken upright
    PICTURE.transpose(PIL.Image.Transpose.ROTATE_90).save(tmp_path / "turned.png", exif=turned)
    forms = ["a, b.png", f"{tmp_path}/a, b.png", f"file://{tmp_path}/a, b.png", "turned.png"]
    forms.append((tmp_path / "a, b.png").as_uri())
    forms += [{"bytes": None, "path": "a, b.png"}, f"data:image/png;base64,{base64.b64encode(PNG).decode()}"]
    rows = [question("<image>", [form]) for form in forms] + [question("<image>", "a, b.png")]
    parts = [{"type": "image", "image": "a, b.png"}, {"type": "image_url", "image_url": {"url": forms[-1]}}]
    rows += [question([part], None) for part in parts] + [question([{"type": "image"}], ["a, b.png"])]
    (tmp_path / "rows.csv").write_text(
        "prompt,images,data_source,reward_model.ground_truth\n<image>,\"['a, b.png']\",geo3k,7\n"
    )
    (expected,) = prompts_of(write_parquet(tmp_path / "rows.parquet", [question("<image>", [PNG])]), model)
    for file in (write_jsonl(tmp_path / "rows.jsonl", rows), tmp_path / "rows.csv"):
        for prompt in prompts_of(file, model):
            assert prompt.ids == expected.ids and (pixels_of(prompt)[0] == pixels_of(expected)[0]).all()


def test_a_template_that_only_the_processor_has_is_used(tmp_path):
    model = write_model(tmp_path / "model", "qwen2_vl")
    (model / "chat_template.jinja").unlink()
    write_jsonl(model / "chat_template.json", [{"chat_template": "Q: {{ messages[0].content }}"}])
    (prompt,) = prompts_of(write_parquet(tmp_path / "rows.parquet", [question("<image>?", [PNG])]), model)
    assert AutoTokenizer.from_pretrained(model).decode(prompt.ids, skip_special_tokens=True) == "Q: ?"


def test_a_drawing_on_nothing_is_shown_on_white(tmp_path, model):
    picture = PIL.Image.new("RGBA", (56, 56))
    picture.putpixel((3, 2), (0, 0, 0, 255))
    (prompt,) = prompts_of(write_parquet(tmp_path / "rows.parquet", [question("<image>", [encoded(picture)])]), model)
    assert (pixels_of(prompt)[0].max(-1) < 255).nonzero() == ([2], [3])


def blank(mode, size):
    return encoded(PIL.Image.new(mode, size))


@pytest.mark.parametrize(
    ("text", "images", "message"),
    [
        ("<image> and <image>", lambda: [PNG], " has 1 image(s) and 2 <image> placeholder(s)"),
        ("See", lambda: [PNG], " has 1 image(s) and 0 <image> placeholder(s)"),
        ("See <image>", list, " has 0 image(s) and 1 <image> placeholder(s)"),
        ("<image><|image_pad|>", lambda: [PNG], " has 1 image(s), and comes out with 2 of the model's image"),
        ("<image><image>", lambda: [PNG, b"<html>"], ", image 2 is not an image in any of: PNG"),
        ("<image>", lambda: [PNG[:9000]], ", image 1 cannot be read: image file is truncated"),
        ("<image>", lambda: [encoded(PICTURE, "JPEG")[:2000]], ", image 1 cannot be read: image file is truncated"),
        ("<image>", lambda: [None], ", image 1 must be a file's path"),
        ("<image>", lambda: [blank("1", (9000, 9000))], ", image 1 has over 80,000,000 pixels"),
        ("<image>", lambda: [blank("RGB", (900, 2))], ", image 1 has 900 x 2 pixels, too narrow"),
        ("<image>", lambda: [blank("I;16", (56, 56))], ", image 1 has more than 8 bits"),
        ("<image>", lambda: [blank("RGB", (700, 700))], ": the prompt has 640 tokens, 625 of them for images"),
    ],
)
def test_a_bad_row_is_named(tmp_path, model, text, images, message):
    file = write_parquet(tmp_path / "rows.parquet", [question("<image>", [PNG]), question(text, images())])
    with pytest.raises(InputError, match=re.escape(f"{file}, row 2{message}")):
        prompts_of(file, model)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (question("<image>", [{"image": "a.png", "max_pixels": 3136}]), "image 1 has its own max_pixels"),
        (question("<image>", [base64.b64encode(PNG).decode()]), "If that is base64, put data:"),
        (question("<video>", None) | {"videos": ["a.mp4"]}, "video is not supported"),
        (question([{"type": "video", "video": "a.mp4"}], None), "has a part of the type 'video'"),
        (question([{"type": "image"}, {"type": "text", "text": "?"}], None), "image 1 must be a file's path"),
        (question([{"type": "image", "image": "a.png", "max_pixels": 3136}], None), "has its own max_pixels"),
    ],
)
def test_other_tools_forms_are_not_misread(tmp_path, model, row, message):
    (tmp_path / "a.png").write_bytes(PNG)
    with pytest.raises(InputError, match=message):
        prompts_of(write_jsonl(tmp_path / "rows.jsonl", [row]), model)


@pytest.mark.parametrize("trainer", ["ppo", "sft"])
@pytest.mark.parametrize(("column", "text"), [("images", "<image>?"), ("image", "?"), ("picture", "?")])
def test_pictures_in_another_column_are_not_passed_over_in_silence(tmp_path, model, trainer, column, text):
    (tmp_path / "a.png").write_bytes(PNG)
    file = write_jsonl(tmp_path / "rows.jsonl", [question(text, None) | {column: "a.png", "response": "7"}])
    settings = {"model.path": str(model), "data.train_files": str(file), "data.prompts_per_step": 1}
    outcome = command("data", "check", "--trainer", trainer, "--config", write_jsonl(tmp_path / "c.yaml", [settings]))
    if column == "picture":
        assert outcome.code == 2 and "has images in the column 'picture'" in outcome.err, outcome
    else:
        assert outcome.code == 0 and "<|vision_end|>?" in outcome.out and "no training row" not in outcome.out, outcome


def test_what_cannot_see_is_refused(tmp_path, model, qwen2):
    file = write_parquet(tmp_path / "rows.parquet", [question("<image>", [PNG])])
    missing = write_jsonl(tmp_path / "missing.jsonl", [question("<image>", ["gone.png"])])
    bare = write_model(tmp_path / "bare", "qwen2_vl")
    (bare / "preprocessor_config.json").unlink()
    critic = tiny.write_model(tmp_path / "critic", "qwen2", vocab_size=2000)
    for settings, message in (
        ({"model.path": qwen2}, "row 1 has images, and model.path reads only text"),
        ({"algorithm.advantage": "gae", "critic.path": critic}, "cannot read the actor's images"),
        ({"reward.model.path": classifier(tmp_path / "classifier")}, "a reward model reads only text"),
        ({"model.path": bare}, "has no usable preprocessor_config.json"),
        ({"data.max_image_pixels": 1000}, "wants 3136 or more"),
        ({"data.train_files": missing}, "line 1, image 1: there is no file 'gone.png'"),
    ):
        with pytest.raises(InputError, match=message):
            prompts_of(file, model, **settings)


def test_sft_refuses_an_image_after_the_first_answer(tmp_path, model):
    turns = [("user", "Hi"), ("assistant", "Hello"), ("user", "<image>"), ("assistant", "A cat")]
    rows = [{"messages": [{"role": role, "content": text} for role, text in turns], "images": [PNG]}]
    overrides = [f"model.path={model}", f"data.train_files={write_parquet(tmp_path / 'rows.parquet', rows)}"]
    overrides += [
        "data.prompts_per_step=1",
        "data.val_files=[]",
        "sft.response_key=response",
        f"trainer.output_dir={tmp_path}/run",
    ]
    with pytest.raises(InputError, match="row 1 has an image after the assistant has begun"):
        sft_preflight.preflight(load_config("sums_sft", overrides, "sft"), Placement())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"start": 3}, "the images do not cover"),
        ({"rows": 3, "columns": 2}, "must be a whole RGB image of 56 x 84 pixels"),
        ({"file": "step_1.jsonl"}, "must be a whole RGB image"),
        ({"file": "gone.png"}, "line 1: cannot read an image"),
        ({"rows": "2"}, "line 1: images must be a list of objects"),
        ({}, "model.path reads only text"),
    ],
)
def test_a_dump_whose_images_do_not_fit_is_refused(tmp_path, model, change, message):
    steps = image_steps(tmp_path / "replay", [[(2, 3)]], steps=1)
    steps[0][0]["images"][0] |= change
    model = model if change else tiny.write_model(tmp_path / "text", "qwen2", vocab_size=2000)
    settings = {"model.path": model, "rollout.replay_dir": write_steps(tmp_path / "replay", steps)}
    with pytest.raises(InputError, match=message):
        preflight(configure(tmp_path / "run", settings), Placement())


def test_geo3k_is_prepared_and_its_recipe_takes_it(tmp_path):
    model = write_model(tmp_path / "model", "qwen2_5_vl", max_position_embeddings=4096)
    (tmp_path / "hub/data").mkdir(parents=True)
    for split, count in (("train", 4), ("test", 2)):
        rows = [{"images": [PNG], "problem": "<image>Find x.", "answer": "2 \\sqrt { 3 }"}] * count
        write_parquet(tmp_path / f"hub/data/{split}-00000-of-00001.parquet", rows)
    outcome = command("data", "geo3k", "--local-dir", tmp_path / "hub", "--output-dir", tmp_path / "out")
    assert outcome.code == 0 and "wrote 4 rows" in outcome.out, outcome
    files = f"data.train_files={tmp_path}/out/train.parquet", f"data.val_files={tmp_path}/out/test.parquet"
    recipe = "--config", "geo3k_grpo_qwen25_vl_3b", f"model.path={model}", "data.prompts_per_step=4"
    outcome = command("data", "check", "--answer", r"<think>So.</think> \boxed{\sqrt{12}}", *recipe, *files)
    assert outcome.code == 0 and "(correct 1, format 1)" in outcome.out, outcome
    assert "<|vision_start|><|image_pad|> x 12<|vision_end|>Find x." in outcome.out


@pytest.mark.parametrize(
    ("response", "score"),
    [
        (r"<think>Half.</think> It is \boxed{\frac{1}{2}}.", 1.0),
        (r"\boxed{3}, no: \boxed{0.5}", 0.9),
        (r"<think>\boxed{0.5}?</think> \boxed{2}", 0.1),
        (r"<think>Half.</think> 0.5", 0.0),
        (r"<think>Half.</think> \boxed{\frac{1}{2}", 0.0),
        (r"\boxed{}", 0.0),
    ],
)
def test_the_geo3k_scorer(response, score):
    assert geo3k(response, r"\frac { 1 }{ 2 }")["score"] == pytest.approx(score)


@pytest.mark.parametrize("degrees", ["", "°", r"^\circ", r"^{\circ}"])
def test_the_geo3k_scorer_reads_an_angle(degrees):
    assert [geo3k(rf"\boxed{{60{degrees}}}", truth)["correct"] for truth in ("60", "30")] == [1, 0]
