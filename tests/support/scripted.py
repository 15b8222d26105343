"""A scheduler on an engine that says what a test tells it to."""

import asyncio
import json
from concurrent.futures import Future

import tiny

from rlmega.config.rl import EndpointConfig
from rlmega.config.schema import DataConfig
from rlmega.data.prompts import Prompt
from rlmega.data.rows import Row
from rlmega.inference.engine import Completion, Sampling
from rlmega.rewards.score import Score
from rlmega.rollout.endpoint.server import Endpoint
from rlmega.rollout.episode import RolloutTask
from rlmega.rollout.request import RolloutRequest
from rlmega.rollout.scheduler import Scheduler
from rlmega.rollout.template import Template

END = 2
TEMPLATE = "{% for t in tools or [] %}{{ t.function.name }} <tool_call>{% endfor %}" + tiny.TEMPLATE
WORDS = tiny.tokenizer()


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def spelled(text):
    """A character a token, which is not how the tokenizer would encode it."""
    return [ids[0] for ids in WORDS(list(text), add_special_tokens=False)["input_ids"]] if text else []


def drawn_text(sample):
    mask = sample.loss_mask or [1] * len(sample.response_ids)
    return WORDS.decode([token for token, flag in zip(sample.response_ids, mask, strict=True) if flag])


class Scripted:
    """Prompt i is answered with the turns of script i. An exception among them is raised, once."""

    number = 0
    index = 0
    restarting = False
    capacity = 64
    failure = None
    restartable = True

    def __init__(self, converse, scripts, budget=900, samples=1, template=TEMPLATE, variables=None, **task):
        def score(row, response):
            future = Future()
            future.set_result(Score(len(response.text)))
            return future

        words = tiny.tokenizer()
        words.chat_template = template
        template = Template(words, DataConfig(chat_template_kwargs=variables or {}), (1, END))
        own = task.pop("row_variables", {})
        self.endpoint = Endpoint(EndpointConfig(**task.pop("endpoint", {})))
        self.scheduler = Scheduler(self, RolloutTask(template, converse, score, 0, endpoint=self.endpoint, **task))
        prompts = [Prompt([10 + i], Row(f"row {i}", "hi", "", "7", {}, variables=own)) for i in range(len(scripts))]
        self.scripts = scripts
        self.requests = []
        self.samplings = []
        self.unfinished = set(range(len(scripts)))
        self.groups = {i: RolloutRequest(prompt, samples, Sampling(budget), 1, i) for i, prompt in enumerate(prompts)}
        self.scheduler.submit(self.groups)

    async def serve(self):
        await asyncio.Event().wait()

    async def generate(self, ids, sampling, seed, images):
        """Like a model, it goes on from what the turn holds so far. A number in a script is a wait of seconds."""
        script = self.scripts[seed[3]]
        turn = seed[6] if len(seed) in (7, 10) else 0
        if isinstance(script[turn], Exception):
            await asyncio.sleep(0.1)
            raise script.pop(turn)
        if isinstance(script[turn], float):
            await asyncio.sleep(script[turn])
        so_far = seed[-1] if len(seed) > 7 else 0
        reply = [*spelled(str(script[turn])), END][so_far:][: sampling.max_tokens]
        self.requests.append((ids, reply, seed))
        self.samplings.append(sampling)
        return Completion(reply, [-1.0] * len(reply), [turn] * len(reply))

    def look(self):
        pass

    def fail(self, error):
        self.lost = str(error)

    def samples(self):
        """None at all if the engine fails."""
        self.scheduler.open(validation=False)
        while self.unfinished:
            progress = self.scheduler.progress(wait=True, validation=False)
            self.unfinished -= set(progress.finished)
            if progress.failure:
                return []
        results = self.scheduler.take(self.groups)
        self.scheduler.close()
        self.endpoint.close()
        return [sample for result in results.values() for sample in result.samples]
