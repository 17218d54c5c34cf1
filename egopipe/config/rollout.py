"""The `rollout` section of a run."""

import json
from typing import Annotated, Any, ClassVar, Literal, get_args

from pydantic import AfterValidator, Field, JsonValue

from egopipe.base.replanning import USUAL_EXECUTE, default_execute
from egopipe.config.base import AfterTraining, Count, Integer, Names, Positive

Chunking = Literal["plain", "guided", "trained"]
CHUNKINGS: tuple[str, ...] = get_args(Chunking)


def chunking_fault(chunking: str, delay: int, max_delay: int | None) -> str | None:
    """Return why a model with this `max_delay` cannot use this chunking, or None if it can."""
    if chunking == "plain":
        return None
    if max_delay is None:
        return "This model cannot continue a previous chunk. Use the chunking `plain`."
    if chunking == "trained" and max_delay < max(1, delay):
        return (
            f"The chunking `trained` needs a model that was trained with model.max_delay of {max(1, delay)} "
            f"or more, and this one has {max_delay}. Train it so, or use `guided`."
        )
    return None


def _not_empty(tasks: Any) -> Any:
    lists = tasks.values() if isinstance(tasks, dict) else [tasks]
    if tasks is not None and not (tasks and all(lists)):
        raise ValueError("it should name at least one task, as should each tier")
    return tasks


class RolloutSettings(AfterTraining):
    UNHASHED_AT_DEFAULT: ClassVar[frozenset[str]] = frozenset({"chunking", "tasks", "prompts", "on_warning"})

    env: str = Field(min_length=1)
    """A preset such as `pusht` or `metaworld`, or a Gymnasium id such as `my_package:MyTask-v0`, in which
    the module that registers it stands before the colon. A `*` in the id stands for each of `tasks`."""
    tasks: Annotated[Names | dict[str, Names] | None, AfterValidator(_not_empty)] = None
    """The tasks or tiers of a suite that run, or tasks by tier, as in `{easy: [Lift], hard: [Stack]}`. Null
    is those that the model's `sim:` source demonstrated, or else all."""
    episodes: Count = Field(default=100, le=100_000)
    """Episodes to run for each task."""
    seed: Annotated[Integer, Field(ge=0)] = Field(default=100_000, le=2_000_000_000)
    """The first episode's seed, which decides its start and the policy's noise. The others count up."""
    execute: Count | None = None
    """Actions to execute from each chunk, and so the steps between two observations. Null plays as the client
    does: 8, at most a quarter of a chunk with real-time chunking, and no fewer than `delay`."""
    delay: Annotated[Integer, Field(ge=0)] = 0
    """A chunk arrives this many steps after its observation, and the earlier chunk runs on meanwhile."""
    chunking: Chunking = "plain"
    """How a chunk joins the one before: `plain` just switches. `guided` is real-time chunking for any flow
    model, and `trained` is that for one with `model.max_delay`."""
    fade: Annotated[Integer, Field(ge=0)] = 0
    """With `guided`, the steps past the delay over which the previous chunk's pull fades out."""
    max_steps: Count | None = Field(default=None, le=1_000_000)
    """The steps after which an episode is cut off; null takes the limit that the environment registers."""
    batch: Count = Field(default=16, le=1024)
    """Observations in one forward pass. With 1, the actions equal those of `infer` bit for bit."""
    robot: str | None = None
    """The dataset that a co-trained model acts as."""
    prompt: str | None = None
    """The task text; null takes the recordings' only one, or else the task's own instruction."""
    prompts: dict[str, str] | None = None
    """Texts for some tasks of a suite, by name, in place of their instructions."""
    options: dict[str, JsonValue] = Field(default_factory=dict)
    """A preset's options, or keyword arguments for `gymnasium.make`."""
    state: Names | None = None
    """The keys of the observation that are joined into the state; null takes its only vector."""
    cameras: dict[str, str] = Field(default_factory=dict)
    """The key of the observation for each camera, such as `{top: pixels/top}`, or `render` for the image
    of `env.render()`. Any other camera takes the image of its own name, or else the main or only one."""
    fps: Positive | None = None
    """The environment's steps per second; null takes its `render_fps`."""
    score: Literal["return", "max_reward"] | None = None
    """An episode's score is the sum of its rewards, or the highest. Null is `max_reward` for a preset and
    `return` for any other environment."""
    success: str | None = None
    """The key of `info` that is true on success; null takes `is_success` or `success`."""
    on_warning: Literal["stop", "log"] = "stop"
    """With `log`, play although the first state is far from the recordings, or seems to be in other units."""

    def interval(self, horizon: int) -> int:
        """Return `execute`, or its default for chunks of `horizon` actions."""
        return self.execute or default_execute(horizon, self.chunking, self.delay)

    def for_recipe(self, include: set[str] | None = None) -> dict[str, Any]:
        """Return the hashed settings, with `options` as JSON text.

        A recipe drops nulls, but a null option is a real argument.
        """
        hashed = super().for_recipe(include) | {"options": json.dumps(self.options, sort_keys=True)}
        if self.chunking == "plain" and "execute" in hashed:
            # A shorter chunk plays fewer, but the model's digest stands for its length.
            hashed["execute"] = self.execute or max(USUAL_EXECUTE, self.delay)
        if self.chunking != "guided":
            hashed.pop("fade", None)
        return hashed
