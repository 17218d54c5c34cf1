"""The `improve` section of a run, and the names of its rounds."""

import re
from typing import Annotated

from pydantic import Field

from egopipe.config.base import Count, Integer
from egopipe.config.rollout import RolloutSettings

ROUND_SUFFIX = r"/round-([1-9][0-9]{0,8})"


class ImproveSettings(RolloutSettings):
    """How a run attempts its task. It does not follow `rollout`, so another test never trains again."""

    rounds: Count = Field(default=1, le=30)
    """How often the model attempts the task, and then trains for `train.steps` on the run's datasets and all
    attempts so far. The last model attempts it too, and the one that succeeded most often is the run's."""
    episodes: Count = Field(default=100, le=100_000)
    """Attempts at each task in each round."""
    seed: Annotated[Integer, Field(ge=0)] = Field(default=1_000_000, le=1_000_000_000)
    """The first attempt's seed. The others count up through the rounds, and none may be one of `rollout`."""
    expert: bool = False
    """The suite's expert takes over where the policy goes astray, and its corrections are learned."""

    @property
    def seeds(self) -> range:
        """The seeds of all rounds."""
        return range(self.seed, self.seed + self.rounds * self.episodes)

    @property
    def played_seeds(self) -> range:
        """The seeds of all rounds, and of the attempts that judge the last round's model."""
        return range(self.seed, self.seeds.stop + self.episodes)

    def last_round(self) -> RolloutSettings:
        """Return the settings of the last round's attempts."""
        shared = {key: getattr(self, key) for key in RolloutSettings.model_fields}
        return RolloutSettings(**shared | {"seed": self.seeds[-self.episodes]})


def round_name(run: str, number: int) -> str:
    """Return the name of a round of this run, or of the run that this round belongs to."""
    return f"{split_round(run)[0]}/round-{number}"


def split_round(name: str) -> tuple[str, int | None]:
    """Return the run and the round in a name such as `pusht/round-2`. A run's own name has no round."""
    found = re.fullmatch(f"(.*){ROUND_SUFFIX}", name, re.S)
    return (found[1], int(found[2])) if found else (name, None)


def shared_seeds(one: range, other: range) -> range:
    return range(max(one.start, other.start), min(one.stop, other.stop))
