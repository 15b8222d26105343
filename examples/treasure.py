"""A game with a state and a reward each turn, for `rollout.function`: walk along a corridor to a treasure."""

import random

from rlmega.rollout.conversation import Conversation

TURNS = 4
STEPS = {"l": -1, "r": 1}


class Corridor:
    def __init__(self) -> None:
        self.place = 0
        self._hide()

    def hint(self) -> str:
        return f"Say left or right. The treasure is to your {'left' if self.treasure < self.place else 'right'}"

    def step(self, answer: str) -> float:
        """1 for a step toward the treasure, and nothing for any other answer."""
        distance = abs(self.treasure - self.place)
        self.place += STEPS.get(answer.strip().lower()[:1], 0)
        closer = abs(self.treasure - self.place) < distance
        if self.place == self.treasure:
            self._hide()
        return float(closer)

    def _hide(self) -> None:
        self.treasure = self.place + random.choice((-2, -1, 1, 2))


async def play(chat: Conversation) -> dict[str, float]:
    game = Corridor()
    right = 0.0
    for _ in range(TURNS):
        chat.add({"role": "user", "content": game.hint()})
        if chat.truncated:
            break
        reward = game.step(await chat.generate(max_tokens=1))
        chat.reward(reward)
        right += reward
    return {"score": 0.0, "right": right / TURNS}  # the turns' rewards are added to the score
