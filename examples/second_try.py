"""A function for `rollout.function`: a wrong answer gets one more try, for half the reward."""

import re

from rlmega.rollout.conversation import Conversation


async def second_try(chat: Conversation) -> float:
    for reward in (1.0, 0.5):
        numbers = re.findall(r"-?\d+", await chat.generate())
        if not chat.truncated and numbers[-1:] == [chat.row.ground_truth]:
            return reward
        if chat.turns == 1:
            chat.add({"role": "user", "content": "That is wrong. Try again."})
        if chat.truncated:
            break
    return 0.0
