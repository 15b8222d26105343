"""`rlmega report`, mostly as Chromium shows it."""

import json
import math
import os
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright
from tiny import read_jsonl, tokenizer, write_jsonl

from rlmega.batch.sample import Sample
from rlmega.commands.main import main
from rlmega.commands.report.samples import _index
from rlmega.rollout.dumps import write_step
from rlmega.rollout.metrics import rollout_metrics

FORMAT_1 = Path(__file__).parents[1] / "data/format_1"
MARKUP = """</div></script></title>'"><img src=x onerror="window.ran=1"><script>window.ran=1</script>{{ 7 * 7 }}&amp;"""
HEALTHY = {
    "critic/score/mean": 0.5,
    "actor/entropy": 0.8,
    "response_length/clip_ratio": 0.1,
    "reward/no_signal_ratio": 0.3,
    "reward/failed": 0,
    "training/rollout_logprobs_diff_mean": 0.008,
    "val/loss": 1.0,
}
GAP = "training/rollout_logprobs_diff_mean"


@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if not program:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not on the PATH. Install it.")
    offline = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=offline)


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def show(browser):
    """Opens the report of some runs. No page may fetch anything, log an error or be wider than its window."""
    context = browser.new_context()
    events = []
    context.on("request", lambda request: request.url.endswith("/report.html") or events.append(request.url))
    context.on("console", lambda message: events.append(message.text))
    context.on("weberror", lambda error: events.append(error.error))

    def show(*arguments, width=1280):
        assert report(*arguments) == 0
        page = context.new_page()
        page.set_viewport_size({"width": width, "height": 900})
        page.goto(Path("report.html").resolve().as_uri())
        page.evaluate("document.querySelectorAll('details').forEach(details => details.open = true)")
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        return page

    yield show
    context.close()
    assert not events


def report(*arguments):
    with pytest.raises(SystemExit) as stop:
        main(["report", *map(str, arguments)])
    return stop.value.code


def write_run(name, rows, **settings):
    write_jsonl(Path(name, "metrics.jsonl"), [{"step": step} | row for step, row in enumerate(rows, 1)])
    Path(name, "run.json").write_text(json.dumps({"config": settings}))
    return name


def chart(page, metric):
    return page.locator("figure").filter(has=page.get_by_text(metric, exact=True))


def extent(figure, path):
    """Where a path is on the screen, read off the axes' labels as a person would: steps from, to; values from, to."""
    left, right, top, bottom, xs, ys = figure.evaluate(
        """(figure, path) => {
            const shape = figure.querySelector(path), box = shape.getBBox(), m = shape.getScreenCTM();
            const labels = (axis, centre) => [...figure.querySelectorAll(axis)].map(
                label => [centre(label.getBoundingClientRect()), Number(label.textContent.replaceAll(",", ""))]);
            return [m.a * box.x + m.e, m.a * (box.x + box.width) + m.e, m.d * box.y + m.f,
                    m.d * (box.y + box.height) + m.f,
                    labels(".x", r => r.left + r.width / 2), labels(".y", r => r.top + r.height / 2)];
        }""",
        path,
    )

    def read(pixel, labels):
        (a, low), *_, (b, high) = labels
        return low + (high - low) * (pixel - a) / (b - a)

    return read(left, xs), read(right, xs), read(bottom, ys), read(top, ys)


def bars(page, section):
    rows = page.locator(f"#{section} tr").all()
    return {row.locator("th").inner_text(): row.locator("span").all_inner_texts() for row in rows}


@pytest.mark.parametrize("width", [1280, 360])
def test_runs_are_overlaid_on_true_axes(show, width):
    a = write_run("a/run", [{"critic/score/mean": step / 10} for step in range(1, 11)], seed=1, lr=2, kwargs={"key": 1})
    b = write_run("b/run", [{"critic/score/mean": value} for value in (-1, 0.5, 0)], seed=7, lr=2, kwargs={"key": 2})
    page = show(a, b, f"{a}/metrics.jsonl", width=width)
    assert page.locator("nav label").all_inner_texts() == ["a/run", "b/run"]
    figure = chart(page, "critic/score/mean")
    assert extent(figure, "[data-run='0'] .line") == pytest.approx((1, 10, 0.1, 1), abs=0.02)
    assert extent(figure, "[data-run='1'] .line") == pytest.approx((1, 3, -1, 0.5), abs=0.02)
    assert page.locator("#settings tr").last.inner_text().split() == ["seed", "1", "7"]
    assert page.locator("#settings tr").count() == 2

    def point_at(step):
        figure.locator("svg").hover(position={"x": figure.locator("svg").bounding_box()["width"] * step / 10, "y": 50})
        return page.locator("#reading div").all_inner_texts()

    assert point_at(2) == ["0.2 at step 2, a/run", "0.5 at step 2, b/run"]
    page.get_by_label("a/run").uncheck()
    assert point_at(3) == ["0 at step 3, b/run"]
    assert figure.locator(".line:visible").count() == 1


def test_phases_show_median_seconds_and_peak_memory(show):
    rows = [{"timing_s/gen": s, "timing_s/novel": 1, "memory/gen_gib": s + 1} for s in (90, 4, 3)]
    page = show(write_run("run", rows), write_run("other", [{"timing_s/gen": 2}]))
    assert bars(page, "time") == {"Generation": ["4", "2"], "novel": ["1"]}
    assert bars(page, "memory") == {"Generation": ["91"]}
    widths = [bar.bounding_box()["width"] for bar in page.locator("#time i").all()]
    assert widths == pytest.approx([widths[2] * 4, widths[2] * 2, widths[2]], abs=1) and widths[2] > 20


def test_a_run_that_an_earlier_rlmega_wrote(show):
    shutil.copytree(FORMAT_1 / "run", "run", ignore=shutil.ignore_patterns("global_step_*"))
    shutil.copytree(FORMAT_1 / "replay", "run/rollouts")
    page = show("run", "--step", 2)
    row = read_jsonl(Path("run/metrics.jsonl"))[1]
    assert set(page.locator("figcaption code").all_inner_texts()) >= {name for name in row if name.startswith("actor/")}
    best, worst = (page.locator(f".{side} b").first.inner_text() for side in ("best", "worst"))
    assert (best, worst) == (f"Reward {row['critic/score/max']:.4g}", f"Reward {row['critic/score/min']:.4g}")
    assert "tokenizer.json is not on this machine" in page.locator("#samples").inner_text()


def test_an_episode_of_several_samples_counts_once(tmp_path):
    write_step(tmp_path, 1, [Sample(0, [1], [2], 1.0, earlier=(Sample(0, [3], [4]),)), Sample(0, [1], [2], 0.0)])
    with (tmp_path / "step_1.jsonl").open("rb") as file:
        assert [(entry.reward, entry.tokens) for entry in _index(file, "")] == [(1, 2), (0, 1)]


def test_best_and_worst_samples(show):
    words = tokenizer()
    words.save_pretrained("model")
    write_run("run", [HEALTHY] * 10, **{"model.path": "model"})

    def sample(group, reward, text, **more):
        ids = [words.encode(part, add_special_tokens=False) for part in (f"{'<|end|>' * 9}sum {group}", text)]
        return Sample(group, *ids, reward, **{"response": text} | more)

    long = "start " + "x" * 9000 + " end"
    samples = [
        *(sample(0, 1.0, "\nright"), sample(0, 0.9, "same prompt"), sample(0, None, "unscored")),
        *(sample(1, 0.8, "call<|end|>result", response="call", loss_mask=[1]), sample(1, -1.0, long, truncated=True)),
        *(sample(2, 0.5, "ids alone", response=None), sample(2, 0.5, "ids alone", response=None)),
    ]
    write_step(Path("run/rollouts"), 9, [sample(0, 0.0, "level"), sample(0, 0.0, "level")])
    write_step(Path("run/rollouts"), 10, samples)
    Path("run/rollouts/step_11.jsonl.partial").write_text("{")
    page = show("run", width=360)
    assert page.locator(".best .response").all_text_contents() == ["\nright", "call<|end|>result", "ids alone"]
    assert page.locator(".best .prompt").all_text_contents() == [f"[9 x <|end|>]sum {group}" for group in range(3)]
    (worst,) = page.locator(".worst .response").all_text_contents()
    assert worst.startswith("start x") and worst.endswith("x end") and "5,010 characters left out" in worst
    assert "6 scored, and 1 not. In 1 of 3 groups all rewards are the same." in page.locator("#samples").inner_text()
    assert rollout_metrics([sample.summary() for sample in samples])["reward/no_signal_ratio"] == pytest.approx(1 / 3)
    assert show("run", "--step=9").locator("#samples h4").all_inner_texts() == ["Every sample has the same reward"]

    Path("run/rollouts/step_10.jsonl").write_text('{"group": 0, "rew')
    assert "Line 1 of step_10.jsonl is not a sample" in show("run").locator("#samples").inner_text()


def test_what_a_run_holds_stays_text(show):
    name = MARKUP.replace("/", "")
    row = {MARKUP: None, f"val-core/{MARKUP}": 1, f"timing_s/{MARKUP}": 1}
    write_run(name, [row], **{"model.path": MARKUP, MARKUP: MARKUP})
    write_step(Path(name, "rollouts"), 1, [Sample(0, [1], [1], 1.0, response=f"{MARKUP}\0\ud800 日本語")])
    page = show(name, write_run("other", [row], **{MARKUP: 1}), width=360)
    chart(page, f"val-core/{MARKUP}").locator("svg").hover()
    assert page.locator("#reading div").first.text_content() == f"1 at step 1, {name}"
    assert page.locator(".response").text_content() == f"{MARKUP}\ufffd\ufffd 日本語"
    assert page.title() == f"{name}, other · rlmega"
    assert page.locator("figcaption code").all_text_contents() == [f"val-core/{MARKUP}", MARKUP]
    assert bars(page, "time") == {MARKUP: ["1", "1"]}
    assert page.locator("#settings td").all_text_contents() == ["", MARKUP, "1"]
    assert page.evaluate("[document.scripts.length, document.images.length, window.ran]") == [1, 0, None]


def test_sft_of_one_step_a_run_that_is_writing_and_one_that_has_just_begun(show):
    write_jsonl(Path("sft/metrics.jsonl"), [{"step": 0, "val/loss": 3}, {"step": 1, "train/loss": 2.5, "val/loss": 2}])
    write_run("writing", [HEALTHY] * 2)
    with Path("writing/metrics.jsonl").open("a") as file:
        file.write('{"step": 3, "critic/score/mean": 0.')
    page = show("sft", "writing", write_run("begun", []))
    assert page.locator("#warnings h3 + p").all_inner_texts() == ["1 step", "2 steps", "No step has finished yet"]
    assert page.locator(".warning").count() == 0
    assert extent(chart(page, "train/loss"), ".dots") == pytest.approx((1, 1, 2.5, 2.5), abs=0.02)
    notes = page.locator("#samples p").all_inner_texts()
    assert notes[0] == "SFT generates no samples." and "rollout.dump=true" in notes[1]
    assert show("begun").locator("figure").count() == 0


def test_numbers_that_are_not_finite_break_the_curve(show):
    values = [1, 2, None, math.nan, math.inf, 4, 3]
    odd = {"never": None, "text": "a", "zero": 0, "huge": 10**400, "large": -1e299, "tiny": 5e-324, "flat": 1e-6}
    page = show(write_run("run", [{"actor/grad_norm": value} | odd for value in values]))
    figure = chart(page, "actor/grad_norm")
    assert extent(figure, ".line") == pytest.approx((1, 7, 1, 4), abs=0.03)
    assert extent(figure, ".breaks")[:2] == pytest.approx((3, 5), abs=0.03)
    assert figure.locator(".line").get_attribute("d").count("M") == 2
    assert extent(chart(page, "flat"), ".line")[2:] == pytest.approx((1e-6, 1e-6), rel=0.01)
    assert "huge, never, actor/grad_norm in steps 1, 2, 3, 4 and 3 more" in page.locator(".warning").inner_text()


def test_a_long_run_makes_a_small_page_that_keeps_a_spike(show):
    rows = [{"actor/grad_norm": 1 + math.sin(step) / 2} for step in range(10_000)]
    rows[7_001]["actor/grad_norm"] = 40
    figure = chart(show(write_run("run", rows)), "actor/grad_norm")
    assert extent(figure, ".band")[2:] == pytest.approx((0.5, 40), abs=0.3)
    assert extent(figure, ".line")[:2] == pytest.approx((1, 10_000), abs=100)
    assert Path("report.html").stat().st_size < 25_000


@pytest.mark.parametrize(
    ("late", "settings", "warning"),
    [
        ({"actor/entropy": 0.1}, {}, "Entropy collapse. Entropy fell from 0.8 to 0.1"),
        ({"response_length/clip_ratio": 0.6}, {}, "Truncation. 60% of the latest responses"),
        ({"reward/no_signal_ratio": 0.9}, {}, "Groups without signal. In 90% of the latest groups"),
        ({"reward/no_signal_ratio": 0.9}, {"algorithm.advantage": "gae"}, None),
        ({"reward/no_signal_ratio": 0.9, "critic/vf_loss": 1}, {}, None),
        ({GAP: 0.05}, {}, "Growing engine gap. The engine's log-probs differ from the trainer's by 0.05 on"),
        ({"val/loss": 1.5}, {}, "Rising validation loss. It was 1 at step 1, and 1.5 at step 20."),
        ({"reward/failed": 2}, {}, "Responses without a score. 10 in steps 16, 17, 18, 19 and 1 more."),
        ({"step": 30}, {}, "Missing steps. metrics.jsonl has no readable row for 14 step(s), from step 16."),
        ({"actor/entropy": 0.3, "response_length/clip_ratio": 0.2, GAP: 0.018, "val/loss": 1.05}, {}, None),
    ],
)
def test_warnings(capsys, late, settings, warning):
    assert report(write_run("run", [HEALTHY] * 15 + [HEALTHY | late] * 5, **settings)) == 0
    *warnings, last = capsys.readouterr().out.splitlines()
    assert last == "wrote report.html" and len(warnings) == bool(warning)
    assert not warning or warnings[0].startswith(f"warning: run: {warning}")


def test_one_odd_step_is_no_trend_and_a_gap_can_be_large_from_the_start(capsys):
    odd = {"actor/entropy": 0.01, "response_length/clip_ratio": 1, "reward/no_signal_ratio": 1, GAP: 1}
    report(write_run("odd", [HEALTHY] * 19 + [odd]), write_run("large", [HEALTHY | {GAP: 0.4}]))
    assert [line[:32] for line in capsys.readouterr().out.splitlines()[:-1]] == ["warning: large: Large engine gap"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["gone"], "gone is not a folder"),
        (["text"], "text/metrics.jsonl is not rlmega's"),
        (["nested"], "nested/metrics.jsonl is not rlmega's"),
        (["outputs"], "outputs has no metrics.jsonl. Give a run's folder, such as outputs/run."),
        (["outputs/run", "--step", "1"], "and all with rollout.dump=true"),
        (["outputs/run", "--output", "outputs/run/metrics.jsonl"], "ends in .html"),
        (["outputs/run", "--output", "outputs/run/run.json/a.html"], "Cannot write"),
    ],
)
def test_bad_input_ends_in_one_message(capsys, arguments, message):
    write_run("outputs/run", [HEALTHY])
    write_run("nested", [{"data": HEALTHY}])
    Path(write_run("text", []), "metrics.jsonl").write_text("step:1 - actor/entropy:0.8\n")
    assert report(*arguments) == 2
    output = capsys.readouterr()
    assert message in output.err and output.err.count("\n") == 1 and not output.out
    assert not list(Path().rglob("*.html*")) and len(read_jsonl(Path("outputs/run/metrics.jsonl"))) == 1
