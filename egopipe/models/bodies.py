"""How a model describes the weights that belong to one body, so that another body can start from them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple


class Meaning(NamedTuple):
    """What one row or column of a weight stands for."""

    kind: str  # "state", "action" or "camera", which are matched between bodies, or anything else
    which: int | str  # the dimension's number, or the camera's name
    detail: tuple[int | str, ...] = ()  # such as the step of a chunk, which must be the same


@dataclass(frozen=True)
class BodyPart:
    """Modules that serve one embodiment, or several through `axes`."""

    title: str  # for messages, and to find the same part of another body
    prefixes: tuple[str, ...]  # of its tensors' names
    camera: str | None = None  # the one that it encodes
    # For each tensor whose shape depends on the body: the axis, and what each place along it stands for.
    axes: Mapping[str, tuple[int, Sequence[Meaning | None]]] = field(default_factory=dict)


def steps(count: int) -> list[Meaning]:
    return [Meaning("step", step) for step in range(count)]
