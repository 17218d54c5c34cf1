"""What a simulator provides: a `Suite` of tasks, and an `Environment` for each episode.

The Snakefile imports a suite's module, so such a module imports its simulator only inside methods.
"""

import re
import warnings
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from typing import TYPE_CHECKING, Any, ClassVar

from egopipe.base.errors import InputError

if TYPE_CHECKING:
    import numpy as np

WHOLE = "observation"  # the key of an observation that is a single array
RENDER = "render"  # the key of the image that is meant for people, such as `env.render()` gives


@dataclass(frozen=True)
class Setup:
    """What an environment is made from."""

    task: str
    options: Mapping[str, Any] = field(default_factory=dict)
    max_steps: int | None = None  # in place of the environment's own limit
    success_key: str | None = None
    renders: bool = False  # whether `RENDER` will be read


@dataclass(frozen=True)
class Transition:
    """The result of one step."""

    reward: float
    success: bool | None  # None if the environment does not say
    is_last: bool


@dataclass(frozen=True)
class View:
    """A rectangle of a camera's frame, in pixels, and the size to which it is scaled."""

    left: int
    top: int
    right: int
    bottom: int
    height: int
    width: int


class Environment(ABC):
    """One episode of one task. It lives in a worker process, which never imports torch."""

    action_dim: int
    fps: float | None = None
    max_steps: int | None = None
    score = "return"  # or "max_reward"
    score_range: tuple[float, float] | None = None
    main_camera: str | None = None  # the key of the image to use if a camera's name matches none
    can_render = False  # whether `read(RENDER)` works
    uses_global_generators = True  # those of Python and NumPy, which each episode then gets a copy of
    dimension_names: Mapping[str, Sequence[str]] = {}  # by the key of a vector, or "action"
    options: ClassVar[Mapping[str, Any]] = {}  # the defaults of `setup.options`

    def __init__(self, setup: Setup) -> None:
        self.setup = setup

    @abstractmethod
    def reset(self, seed: int) -> None:
        """Begin the episode. The seed and the actions must decide all that happens in it."""

    @abstractmethod
    def step(self, action: "np.ndarray") -> Transition:
        """Apply one action."""

    @abstractmethod
    def keys(self) -> Sequence[str]:
        """Return the names of the observation's vectors and images."""

    @abstractmethod
    def read(self, key: str) -> Any:
        """Return one vector or RGB image of the present observation. Render here, and not in `step`."""

    def render_view(self, key: str, view: View) -> "np.ndarray":
        """Return a part of an image as uint8 (H, W, 3). Override this if a part is cheaper than the whole."""
        from egopipe.sim.video import as_rgb, scaled

        part = as_rgb(self.read(key))[view.top : view.bottom, view.left : view.right]
        return scaled(part, view)

    def instruction(self) -> str | None:
        """Return this episode's instruction, for a task that has no fixed one."""
        return None

    def close(self) -> None:  # noqa: B027 (most environments hold nothing)
        """Free what the episode holds."""


@dataclass(frozen=True)
class Task:
    """One task of a suite."""

    name: str
    environment: type[Environment]
    instruction: str | None = None
    tier: str | None = None
    """A group of tasks, such as "hard". Each tier counts equally in `tier_mean`."""
    expert: Callable[[Any], Any] | None = None
    """`expert(environment)` returns the action that does the task, from the present state."""
    other_wordings: tuple[str, ...] = ()
    """The texts that public recordings give this task, or the `wording_key` of each."""

    def instruction_among(self, known: Iterable[str]) -> str | None:
        """Return the instruction, in the words that a model was trained on if `known` has them."""
        known = list(known)
        if self.instruction in known:
            return self.instruction
        alike = (text for text in known if not {text, wording_key(text)}.isdisjoint(self.other_wordings))
        return next(alike, self.instruction)


@dataclass(frozen=True)
class Suite:
    """Named tasks that share one robot: the same observations and the same actions."""

    tasks: Sequence[Task]
    package: str
    """The distribution that simulates them. Another version of it makes rollouts stale."""
    version: int = 1
    """Raise it when the same seed comes to give another episode."""
    options_for_recordings: Mapping[str, Any] = field(default_factory=dict)
    """Default options for a model that was trained on recordings that egopipe did not generate."""
    stand_in: str | None = None
    """`MODULE:FUNCTION` of a stand-in for people. `function(environment, seed, instruction, file)` does the
    task, writes the episode in EgoDex's layout, and returns whether it succeeded."""


def wording_key(text: str) -> str:
    """Return a checksum of a text's words, which recognizes it whatever its case and punctuation."""
    words = re.findall(r"\w+", text.casefold())
    return f"{zlib.crc32(' '.join(words).encode()):08x}"


def imported(module: str, needed_by: str, extra: str) -> Any:
    """Import a simulator's module, or say which extra installs it."""
    try:
        with warnings.catch_warnings(action="ignore"):  # such as pygame's, which every worker would repeat
            return import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(
            f"{needed_by} needs the package {error.name}, which is missing. Install it with "
            f"`pip install 'egopipe[{extra}]'`."
        ) from None
    except ImportError as error:
        raise InputError(
            f"{needed_by} cannot load {module}: {error}. Install the library that this names."
        ) from None
