"""The responses that a loop's rows hold, as samples."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol

from rlmega.batch.sample import Sample
from rlmega.config import Config
from rlmega.config.checks import require
from rlmega.data.cells import unpack_messages
from rlmega.data.columns import Columns
from rlmega.data.encoder import Encoder
from rlmega.data.files import load
from rlmega.data.lengths import Lengths
from rlmega.data.messages import check_asks
from rlmega.data.rows import check_holds_prompt, source_of, text_or_messages
from rlmega.data.spreadsheets import Expected
from rlmega.data.task import TaskReader
from rlmega.data.transcripts import Transcript
from rlmega.errors import UsageError
from rlmega.runs.origins import open_model


class _OpenRun(Protocol):
    config: Config

    def say(self, text: str) -> None: ...


class Responses:
    """The responses that rows hold in the columns `keys`, as samples with the ids that SFT would train on.

    It reads all of the run's rows at once, so that a bad one stops the run before its first step. Raises InputError.
    """

    def __init__(self, run: _OpenRun, keys: Sequence[str]) -> None:
        if isinstance(keys, str) or not keys or not all(isinstance(key, str) for key in keys):
            raise UsageError(f'Responses takes a list of columns, such as ["chosen", "rejected"], not {keys!r:.80}.')
        config = run.config
        data = config.data
        generates = config.loop.data == "prompts"
        self._keys = keys
        self._data = data
        self._prompt_key = data.prompt_key
        self._encoder = _open_encoder(config)
        require(bool(data.train_files), f"data.train_files is empty. Name files with the columns {', '.join(keys)}.")
        self._rows = self._load(data.train_files)
        self._by_prompt: dict[int, list[int]] = defaultdict(list)
        self._dropped = 0
        for index, samples in enumerate(self._rows):
            if not samples:
                self._dropped += 1
            elif generates:
                self._by_prompt[hash(tuple(_prompt_of(samples[0])))].append(index)
        limit = f"{self._encoder.lengths.key} ({self._encoder.lengths.limit})"
        require(self._dropped < len(self._rows), f"Every row in data.train_files is over {limit}. Raise that.")
        if self._dropped:
            run.say(f"warning: {self._dropped} of {len(self._rows)} training rows are over {limit}, and are left out.")
        if not generates:  # else validation only generates
            val_rows = self._load(data.val_files)
            require(not val_rows or any(val_rows), f"Every row in data.val_files is over {limit}. Raise that.")

    def of_row(self, row: Mapping[str, Any]) -> list[Sample]:
        """One for each key, with the same prompt, in group 0. None at all if data.overlong drops the row."""
        return self._encode(Columns(f"The row {row!r:.80}", dict(row)))

    def of_prompt(self, sample: Sample) -> list[Sample]:
        """Those of all training rows with the prompt that a collected sample answers."""
        prompt = _prompt_of(sample)
        rows = [self._rows[index] for index in self._by_prompt.get(hash(tuple(prompt)), ())]
        found = [each for samples in rows for each in samples if _prompt_of(each) == prompt]
        if not found and not self._dropped:
            raise UsageError(
                f"No row of data.train_files has the prompt that group {sample.group} answers. Responses.of_prompt "
                "needs the rows' prompts as they are, so no tools or rollout function may add to them."
            )
        return found

    def _load(self, files: Sequence[str]) -> Sequence[list[Sample]]:
        return load(files, self._encode, Expected([self._prompt_key, *self._keys]))

    def _encode(self, columns: Columns) -> list[Sample]:
        transcripts = [self._transcript(columns, key) for key in self._keys]
        source = source_of(columns.get("data_source"), self._data)
        samples = []
        for transcript in transcripts:
            passages = self._encoder.encode(transcript)
            if not passages:
                return []
            *earlier, last = (passage._replace(data_source=source).sample(0) for passage in passages)
            samples.append(replace(last, earlier=tuple(earlier)))
        require(
            all(_prompt_of(sample) == _prompt_of(samples[0]) for sample in samples),
            f"{columns.place}: {' and '.join(self._keys)} must answer the same prompt, and they differ before their "
            "last message. Remove the row, or put what they share into the prompt and the rest into each.",
        )
        return samples

    def _transcript(self, columns: Columns, key: str) -> Transcript:
        place = f"{columns.place}, {key}"
        reader = TaskReader(Columns(place, columns.values), [self._prompt_key, *self._keys])
        response = _response(columns, key)
        answer = (
            [{"role": "assistant", "content": response}] if isinstance(response, str) else reader.messages(response)
        )
        require(
            answer[-1]["role"] == "assistant",
            f"{place} ends in a message of the role {answer[-1]['role']!r:.80}. End it with the assistant's response.",
        )
        if answer[0]["role"] != "assistant":  # a whole conversation
            prompt: str | list[Any] = answer[:-1]
            answer = answer[-1:]
            check_holds_prompt(columns, self._prompt_key, prompt, key)
        elif columns.get(self._prompt_key) is None:
            raise columns.missing(self._prompt_key, "Add the column, or name another in data.prompt_key.")
        else:
            prompt = text_or_messages(columns, self._prompt_key)
        task = reader.read(prompt, answer)
        require(not task.images, f"{place} has images, and a loop's own samples take none. Remove the row.")
        start = len(task.messages) - len(answer)
        check_asks(place, task.messages[:start])
        taught = [start + index for index, message in enumerate(answer) if message["role"] == "assistant"]
        return Transcript(place, task.messages, taught, task.variables, task.is_text and isinstance(response, str))


def _open_encoder(config: Config) -> Encoder:
    source = open_model(config, "model.path")
    tokenizer = source.tokenizer(config.model.trust_remote_code)
    encoder = Encoder(tokenizer, source.stop_ids(tokenizer), source.hf.vocab_size, config)
    if config.loop.data == "prompts":  # whose micro-batches are sized by these keys, and not by sft.max_tokens
        key = "data.max_prompt_tokens + rollout.max_response_tokens"
        encoder.lengths = Lengths(tokenizer, key, config.context, config.data.overlong)
    return encoder


def _response(columns: Columns, key: str) -> str | list[Any]:
    """Text, or messages. A file may hold those as text, or a lone one without its list."""
    value = columns.get(key)
    if value is None:
        raise columns.missing(key, "Add the column, or remove the row.")
    if isinstance(value, dict) and value.keys() & {"role", "from"}:
        return [value]
    unpacked = unpack_messages(columns.place, key, value)
    return unpacked if isinstance(unpacked, list) and unpacked else text_or_messages(columns, key, answer=True)


def _prompt_of(sample: Sample) -> list[int]:
    return sample.episode[0].prompt_ids
