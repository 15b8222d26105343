"""What the handoff copies and leaves behind."""

import functools
import gc
import threading

import psutil
import torch
from faults import patch
from ranks import run_job
from tiny import prompt_rows, write_jsonl

from rlmega.data.prompts import Prompt
from rlmega.megatron import offload
from rlmega.trainer.agreement import probe_ids


def test_an_offload_buffer_makes_each_host_buffer_once_and_copies_only_what_changed(monkeypatch):
    sizes = []
    make = offload.host_buffer
    monkeypatch.setattr(offload, "host_buffer", lambda size, pinned: sizes.append(size) or make(size, pinned))
    tensors = [torch.arange(4.0)]
    buffer = offload.OffloadBuffer(lambda: tensors)

    def cycle():
        buffer.offload()
        assert not any(tensor.untyped_storage().nbytes() for tensor in tensors)
        buffer.restore()
        return [tensor.tolist() for tensor in tensors]

    assert cycle() == [[0, 1, 2, 3]]
    tensors[0] += 1
    assert cycle() == [[0, 1, 2, 3]]  # it was not told of the change, so it did not copy
    tensors.append(torch.ones(2))
    for value in (5, 6):
        tensors[0][0] = value
        buffer.changed = True
        assert cycle() == [[value, 1, 2, 3], [1, 1]]
    assert sizes == [16, 8]


def count_what_is_held():
    from rlmega.runs.journal import Journal
    from rlmega.trainer import job

    log = Journal.log

    def count_and_log(self, step):
        if step in (10, 50):
            self._saver.wait()
            gc.collect()
            tensors = [item for item in gc.get_objects() if type(item) in (torch.Tensor, torch.nn.Parameter)]
            held = {"tensors": len(tensors), "files": psutil.Process().num_fds(), "threads": threading.active_count()}
            held["bytes"] = sum(tensor.untyped_storage().nbytes() for tensor in tensors)
            self._metrics.add({f"held/{name}": count for name, count in held.items()})
        log(self, step)

    patch(job, "moves_memory", lambda device: True)
    patch(Journal, "log", count_and_log)


def test_fifty_cycles_with_validation_and_saves_leave_nothing_behind(tmp_path, llama):
    (tmp_path / "reward.py").write_text("def score(solution_str, **_): return len(solution_str) % 3")
    rows = write_jsonl(tmp_path / "rows.jsonl", prompt_rows(2))
    settings = {
        "model.path": llama,
        "data": {"train_files": rows, "val_files": rows, "prompts_per_step": 1, "max_prompt_tokens": 48},
        "rollout": {"samples_per_prompt": 2, "max_response_tokens": 1, "offload": "always"},
        "reward": {"function": f"{tmp_path}/reward.py:score", "workers": 1},
        "algorithm": {"advantage": "gae", "kl_reward_coef": 0.01},
        "trainer.steps": 50,
        "trainer.validate_every": 5,
        "trainer.save_every": 10,
    }
    steps = run_job(tmp_path / "run", settings, before=count_what_is_held)
    early, late = ({k: v for k, v in steps[step].items() if k.startswith("held/")} for step in (10, 50))
    assert early == late and early["held/bytes"] > 0


def test_the_probe_holds_no_image_tokens():
    assert probe_ids([Prompt([1, 9, 9, 2], None, reserved=(9,)), Prompt([3], None)], 5) == [1, 2, 3, 1, 2]


def on_a_card_of_100_gib(peaks):
    """`peaks` has the GiB of the update in each step."""
    from rlmega.runs import metrics
    from rlmega.runs.metrics import Metrics
    from rlmega.trainer import handoff, job, staying

    phase = Metrics.phase
    offload = handoff.Handoff.offload

    def note_and_offload(self, model):
        self._metrics.values["offloads"] += self._staying.offloads and model.name == "actor"
        offload(self, model)

    def name_and_enter(self, name):
        peak = peaks.pop(0) if name == "update_actor" else 10
        patch(metrics, "peak_memory", lambda _: peak * 2**30)
        return phase(self, name)

    patch(job, "moves_memory", lambda device: True)
    patch(staying, "card_memory", lambda device: (50 * 2**30, 100 * 2**30))
    patch(Metrics, "phase", name_and_enter)
    patch(handoff.Handoff, "offload", note_and_offload)


def test_a_trainer_that_stayed_offloads_again_when_responses_grow_or_the_card_fills(tmp_path, llama):
    (tmp_path / "agent.py").write_text(
        "async def converse(chat):\n"
        "    await chat.generate(max_tokens=1)\n"
        "    chat.add({'role': 'user', 'content': '!' * chat.row.extra_info['grows']})\n"
        "    await chat.generate(max_tokens=1)\n"
        "    return id(chat) % 1009\n"
    )
    growth = [1, 1, 2, 90, 90, 90, 90, 90, 90]
    rows = [{"prompt": "Go on.", "extra_info": {"grows": each}} for each in growth]
    settings = {
        "model.path": llama,
        "data": {"train_files": write_jsonl(tmp_path / "rows.jsonl", rows), "prompts_per_step": 1, "shuffle": False},
        "rollout": {"function": f"{tmp_path}/agent.py:converse", "samples_per_prompt": 2},
        "algorithm.kl_loss_coef": 0.1,
        "trainer.steps": 9,
    }
    peaks = [40, 40, 40, 70, 70, 70, 95, 95, 95]
    steps = run_job(tmp_path / "run", settings, before=functools.partial(on_a_card_of_100_gib, peaks))
    # Before step 4's update, for its lengths. Step 5 shows room again. Then after step 7's, which filled the card.
    assert [step["offloads"] for step in steps] == [1, 0, 0, 1, 1, 0, 1, 1, 1]
