"""Generation inside the trainer's process, with transformers, for machines without SGLang. Every rank is an engine."""

import asyncio
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rlmega.batch.images import place_images
from rlmega.batch.sample import Image
from rlmega.batch.sets import SamplingSets
from rlmega.distributed.world import World
from rlmega.errors import RolloutError
from rlmega.inference.adapters import Served
from rlmega.inference.embedded_lora import attach_adapters
from rlmega.inference.embedded_routes import RouteRecorder
from rlmega.inference.engine import Completion, Sampling
from rlmega.inference.sampling import draw
from rlmega.inference.views import checkpoint_views
from rlmega.models.empty import empty_model
from rlmega.models.pixels import decode, encode, patches
from rlmega.models.source import ModelSource


class _Prompt(NamedTuple):
    ids: tuple[int, ...]
    images: tuple[Image, ...]


@dataclass
class _Request:
    prompt: _Prompt
    sampling: Sampling
    random: np.random.Generator
    done: asyncio.Future[Completion]
    reply: Completion = field(default_factory=Completion)
    sets: list[list[int]] = field(default_factory=list)
    routes: list[np.ndarray] = field(default_factory=list)  # of the tokens that were read before each draw

    @property
    def distribution(self) -> Sampling:
        """What the requests of a batch have in common."""
        return replace(self.sampling, max_tokens=0, routes_from=None)

    def finish(self) -> None:
        sets = SamplingSets.of(self.sets) if self.sets else None
        self.done.set_result(
            replace(self.reply, sets=sets, routes=np.concatenate(self.routes) if self.routes else None)
        )


class EmbeddedEngine:
    failure: str | None = None
    restartable = False
    restarting = False
    can_pause = False  # it computes a response again, so every log-prob is exactly its version's

    def __init__(self, source: ModelSource, dtype: torch.dtype, batch: int, world: World, served: Served) -> None:
        self.number = world.rank
        self.index: int | None = world.rank
        self.capacity = batch
        self._version = 0
        self._drawn = 0
        self._waiting: list[_Request] = []
        self._running: list[_Request] = []
        self._arrival = asyncio.Event()
        self._device = world.device
        family = source.family
        self._processor = source.image_processor if family.tower else None
        self._model = empty_model(source, dtype, world.device)
        self._parameters = dict(self._model.requires_grad_(False).named_parameters())
        self.views = checkpoint_views(self._model, family) | attach_adapters(self._model, family, served)
        self._routes = RouteRecorder(self._model, family.routing) if family.routing else None
        self.sleep()

    def wake_weights(self) -> None:
        for parameter in self._parameters.values():
            parameter.untyped_storage().resize_(parameter.nbytes)

    def set_version(self, version: int) -> None:
        self._version = version

    def wake_cache(self) -> None:
        """The KV cache lives only as long as its batch."""

    def logprobs(self, ids: list[int]) -> list[float]:
        tokens = torch.tensor(ids, device=self._device)
        logits = self._model(input_ids=tokens[None, :-1], use_cache=False).logits[0]
        return logits.float().log_softmax(-1).gather(1, tokens[1:, None])[:, 0].tolist()

    def sleep(self) -> None:
        for parameter in self._parameters.values():
            parameter.untyped_storage().resize_(0)

    def pause(self) -> None:
        raise NotImplementedError

    def resume(self) -> None:
        raise NotImplementedError

    def take_drawn(self) -> int:
        drawn = self._drawn
        self._drawn = 0
        return drawn

    def fail(self, error: RolloutError) -> None:
        """There is nothing to free."""

    def look(self) -> None:
        """It has no process that could fail."""

    def relaunch(self) -> None:
        raise NotImplementedError

    def has_relaunched(self) -> bool:
        return False

    def restart(self) -> None:
        """It is never replaced."""

    def close(self) -> None:
        """There is no process to end."""

    async def generate(
        self, ids: list[int], sampling: Sampling, seed: tuple[int, ...], images: tuple[Image, ...]
    ) -> Completion:
        request = _Request(_Prompt(tuple(ids), images), sampling, np.random.default_rng(seed), asyncio.Future())
        self._waiting.append(request)
        self._arrival.set()
        return await request.done

    async def abort(self) -> None:
        for request in self._waiting + self._running:
            if not request.done.done():
                request.finish()
        self._waiting = []

    async def serve(self) -> None:
        self._waiting = []
        self._running = []
        while True:
            while not self._waiting:
                self._arrival.clear()
                await self._arrival.wait()
            sampling = self._waiting[0].distribution
            batch = [request for request in self._waiting if request.distribution == sampling][: self.capacity]
            taken = set(map(id, batch))
            self._waiting = [request for request in self._waiting if id(request) not in taken]
            self._running = batch
            for _ in self._decode(batch, sampling):
                await asyncio.sleep(0)  # lets the responses that have ended go off to be scored

    def _decode(self, batch: list[_Request], sampling: Sampling) -> Iterator[None]:
        """Yields after each token. Each distinct prompt is read once, and a response that ends leaves the batch."""
        prompts = {prompt: row for row, prompt in enumerate(dict.fromkeys(request.prompt for request in batch))}
        output, mask, positions = self._read(list(prompts))
        cache = output.past_key_values
        rows = self._tensor([prompts[request.prompt] for request in batch])
        cache.reorder_cache(rows)
        logits = self._model.lm_head(output.last_hidden_state[:, -1])[rows]
        mask = mask[rows]
        positions = positions[rows]
        self._note_prompt_routes(batch, prompts)

        while True:
            uniform = self._tensor([request.random.random() for request in batch], torch.float64)
            tokens, logprobs, sets = draw(logits, sampling, uniform)
            if not logprobs.isfinite().all():
                raise RolloutError(
                    "The model's logits are not finite, so nothing can be drawn from them. "
                    "If an update has ruined it, lower actor.lr."
                )
            for row, (request, token, logprob) in enumerate(
                zip(batch, tokens.tolist(), logprobs.tolist(), strict=True)
            ):
                request.sets += sets[row : row + 1]
                request.reply.ids.append(token)
                request.reply.logprobs.append(logprob)
                request.reply.versions.append(self._version)
                if request.reply.ended(request.sampling):
                    request.finish()
            self._drawn += len(batch)
            yield
            alive = [row for row, request in enumerate(batch) if not request.done.done()]
            if not alive:
                return
            if len(alive) < len(batch):
                batch = [batch[row] for row in alive]
                rows = self._tensor(alive)
                cache.reorder_cache(rows)
                tokens = tokens[rows]
                mask = mask[rows]
                positions = positions[rows]
            positions = positions + 1
            mask = torch.nn.functional.pad(mask, (0, 1), value=1)
            logits = self._model(tokens[:, None], mask, positions, past_key_values=cache, use_cache=True).logits[:, -1]
            self._note_routes(batch)

    def _note_prompt_routes(self, batch: list[_Request], prompts: dict[_Prompt, int]) -> None:
        wanting = [request for request in batch if request.sampling.routes_from is not None]
        if self._routes and wanting:
            routes = self._routes.latest(len(prompts))
            for request in wanting:
                own = routes[prompts[request.prompt], -len(request.prompt.ids) :]
                request.routes.append(own[request.sampling.routes_from :])

    def _note_routes(self, batch: list[_Request]) -> None:
        if self._routes and any(request.routes for request in batch):
            for request, routes in zip(batch, self._routes.latest(len(batch)), strict=True):
                if request.routes:
                    request.routes.append(routes)

    def _read(self, prompts: list[_Prompt]) -> tuple[Any, Tensor, Tensor]:
        """The decoder's output, the mask, and the [prompts, 1] positions of the last tokens. Padding is on the left."""
        width = max(len(prompt.ids) for prompt in prompts)
        gaps = [width - len(prompt.ids) for prompt in prompts]
        ids = self._tensor([(0,) * gap + prompt.ids for gap, prompt in zip(gaps, prompts, strict=True)])
        counted = np.arange(width) - np.array(gaps)[:, None]
        mask = self._tensor(counted >= 0)
        positions = counted.clip(min=0)
        embeddings = self._model.get_input_embeddings()(ids)
        inputs = {"inputs_embeds": embeddings, "attention_mask": mask}
        if any(prompt.images for prompt in prompts):
            positions = np.tile(positions, (3, 1, 1))
            for row, (gap, prompt) in enumerate(zip(gaps, prompts, strict=True)):
                place_images(positions[:, row, gap:], prompt.images)
            inputs |= self._show_images(embeddings, prompts, gaps)
        last = positions[..., -1].reshape(-1, len(prompts), 1)[0]  # a prompt ends in text, where the axes agree
        output = self._model.get_decoder()(**inputs, position_ids=self._tensor(positions), use_cache=True)
        return output, mask, self._tensor(last)

    def _show_images(self, embeddings: Tensor, prompts: list[_Prompt], gaps: list[int]) -> dict[str, Any]:
        """Writes them into the embeddings, and returns the decoder's arguments for what the tower feeds its layers."""
        shown = torch.zeros(embeddings.shape[:2], dtype=torch.bool, device=self._device)
        features = []
        for row, (gap, prompt) in enumerate(zip(gaps, prompts, strict=True)):
            for image in prompt.images:
                shown[row, gap + image.start :][: image.tokens] = True
                pixels, grid = patches([decode(image)], self._processor, self._device)
                features.append(encode(self._model.model.visual, pixels, grid))
        embeddings[shown], *fed = torch.cat(features).unbind(1)
        return {"visual_pos_masks": shown, "deepstack_visual_embeds": fed} if fed else {}

    def _tensor(self, values: list[Any] | np.ndarray, dtype: torch.dtype = torch.long) -> Tensor:
        return torch.tensor(values, dtype=dtype, device=self._device)
