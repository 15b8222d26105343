"""A turn that is cut, by an abort or by the loss of its engine."""

import asyncio

from hypothesis import given
from hypothesis import strategies as st

from rlmega.errors import RolloutError
from rlmega.inference.engine import Completion, Sampling
from rlmega.rollout.dispatcher import Dispatcher, TurnRequest

STOP = 50


class Counting:
    """Each token is the one before it plus 1. It draws `allowed` tokens, and then waits to be aborted."""

    def __init__(self):
        self.version = 0
        self.allowed = 0
        self.seeds = []
        self.waiting = asyncio.Event()
        self.aborted = asyncio.Event()

    async def serve(self):
        await asyncio.Event().wait()

    async def generate(self, ids, sampling, seed, images):
        self.seeds.append(seed)
        if self.allowed is None:
            raise RolloutError("gone")
        reply = Completion()
        while len(reply.ids) < self.allowed and not reply.ended(sampling):
            reply.ids.append((ids + reply.ids)[-1] + 1)
            reply.logprobs.append(-reply.ids[-1] - self.version / 10)
            reply.versions.append(self.version)
        self.waiting.set()
        if not reply.ended(sampling):
            await self.aborted.wait()
        return reply

    async def abort(self):
        self.aborted.set()


@given(st.lists(st.integers(1, 9) | st.none(), max_size=6), st.integers(1, 30), st.integers(20, STOP - 1))
def test_a_cut_turn_keeps_its_budget_and_each_tokens_logprob_and_version(pieces, budget, start):
    async def run():
        engine = Counting()
        dispatcher = Dispatcher(engine)
        request = TurnRequest([start], Sampling(budget, stop_ids=(STOP,)), (7,), validation=False)
        turn = asyncio.create_task(dispatcher.generate(request))
        for version, allowed in enumerate([*pieces, budget]):
            engine.version = version
            engine.allowed = allowed
            engine.waiting.clear()
            engine.aborted.clear()
            dispatcher.error = None
            dispatcher.open(validation=False)
            while not (engine.waiting.is_set() or dispatcher.error or turn.done()):
                await asyncio.sleep(0)
            await dispatcher.drain()
        return await turn, engine.seeds

    reply, seeds = asyncio.run(run())
    ids = list(range(start + 1, STOP + 1))[:budget]
    versions = [version for version, allowed in enumerate([*pieces, budget]) for _ in range(allowed or 0)][: len(ids)]
    assert reply == Completion(ids, [-token - each / 10 for token, each in zip(ids, versions, strict=True)], versions)
    assert len(set(seeds)) == len(set(versions))


def test_trainings_requests_wait_while_validations_run():
    async def run():
        engine = Counting()
        engine.allowed = 9
        dispatcher = Dispatcher(engine)
        requests = [TurnRequest([1], Sampling(2), (validation,), validation) for validation in (False, True)]
        training, validation = (asyncio.create_task(dispatcher.generate(request)) for request in requests)
        dispatcher.open(validation=True)
        await validation
        await dispatcher.drain()
        assert engine.seeds == [(True,)]
        dispatcher.open(validation=False)
        assert (await training).ids == [2, 3]
        await dispatcher.cancel()

    asyncio.run(run())
