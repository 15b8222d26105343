"""An agent of the OpenAI Agents SDK, trained as it is. It needs `pip install openai-agents`."""

from agents import (
    Agent,
    MaxTurnsExceeded,
    ModelBehaviorError,
    OpenAIChatCompletionsModel,
    RunConfig,
    Runner,
    function_tool,
)
from calculator import calculator
from openai import AsyncOpenAI

from rlmega.rollout.conversation import Conversation

AGENT = Agent(name="Solver", tools=[function_tool(calculator)])


async def run(chat: Conversation) -> float | None:
    """The agent knows nothing of training. This only points it at the endpoint, and leaves the reward to the scorer."""
    async with AsyncOpenAI(base_url=chat.base_url, api_key=chat.api_key) as client:
        model = OpenAIChatCompletionsModel(chat.model, client)
        try:
            await Runner.run(AGENT, chat.messages, run_config=RunConfig(model=model, tracing_disabled=True))
        except (MaxTurnsExceeded, ModelBehaviorError):
            return 0.0
    return None
