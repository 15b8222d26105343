"""An environment of the `verifiers` library, which knows nothing of rlmega: find a digit from hints."""

import re
import ssl

import openai
import verifiers.v1 as vf
from verifiers.v1.dialects.chat import message_to_wire

__all__ = ["Chat", "Digits", "Game"]  # where verifiers looks for them

RULES = "Guess my digit, from 0 to 9. You have three tries. Reply with one digit."
TRIES = 3
TLS = ssl.create_default_context()  # slow to make, and each client would make its own


def guess(reply: str | None) -> int | None:
    digit = re.search("[0-9]", reply or "")
    return int(digit[0]) if digit else None


class Secret(vf.TaskData):
    digit: int


class Guessing(vf.Task[Secret, vf.State, vf.TaskConfig]):
    @vf.reward
    async def found(self, trace: vf.Trace) -> float:
        return float(guess(trace.last_reply) == self.data.digit)

    @vf.reward(weight=0.1)
    async def variety(self, trace: vf.Trace) -> float:
        return len({guess(message.content) for message in trace.assistant_messages} - {None}) / TRIES


class Digits(vf.Taskset[Guessing, vf.TasksetConfig]):
    def load(self) -> list[Guessing]:
        return [Guessing(Secret(prompt=RULES, digit=digit), self.config.task) for digit in range(10)]


class Game(vf.Env[vf.SingleAgentEnvConfig]):
    async def run(self, task: Guessing, agents: vf.Agents) -> None:
        async with agents.agent.interaction(task) as player:
            hint = None
            for _ in range(TRIES):
                turn = await player.turn(hint)
                said = guess(turn.last_reply)
                if turn.terminated or said == task.data.digit:
                    break
                hint = "That is no digit." if said is None else "Higher." if said < task.data.digit else "Lower."


class Chat(vf.Harness[vf.HarnessConfig]):
    """Asks for one reply, in this process. The built-in harnesses download their programs when they start."""

    SUPPORTS_RESUME = True
    EXECUTES_CODE = NEEDS_CONTAINER = False

    async def launch(self, ctx, trace, runtime, endpoint, secret, mcp_urls, data) -> vf.ProgramResult:
        _, prompt = self.resolve_prompt(data)
        messages = [vf.UserMessage(content=prompt)] if isinstance(prompt, str) else prompt
        http = openai.DefaultAsyncHttpxClient(verify=TLS)
        async with openai.AsyncOpenAI(base_url=endpoint, api_key=secret, timeout=None, http_client=http) as client:
            try:
                await client.chat.completions.create(model=ctx.model, messages=list(map(message_to_wire, messages)))
            except openai.BadRequestError as error:
                if "context_length_exceeded" not in error.message:  # a full context only ends the game
                    raise
        return vf.ProgramResult(exit_code=0, stdout="", stderr="")
