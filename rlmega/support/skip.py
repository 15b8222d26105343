"""`rlmega.SKIP`, which a scorer or a rollout function returns to leave a sample out of its group."""

import enum


class Skip(enum.Enum):
    """An enum, so that its member is still itself after a trip to another process."""

    SKIP = "SKIP"

    def __repr__(self) -> str:
        return "rlmega.SKIP"


SKIP = Skip.SKIP
