"""The events of a trace in Kineto's format, each placed in a phase of the step."""

import bisect
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

PHASES = ("data", "augmentation", "forward", "backward", "clip", "optimizer")


@dataclass(frozen=True)
class Event:
    name: str
    thread: Any
    start: float  # microseconds
    end: float
    args: Mapping[str, Any]

    @property
    def duration(self) -> float:
        return self.end - self.start

    def holds(self, other: "Event") -> bool:
        return self.thread == other.thread and self.start <= other.start and other.end <= self.end


class Trace:
    def __init__(self, trace: Mapping[str, Any]) -> None:
        self._events: dict[str, list[Event]] = defaultdict(list)
        for raw in trace["traceEvents"]:
            if raw.get("ph") in ("X", "i"):
                event = Event(
                    raw["name"], raw["tid"], raw["ts"], raw["ts"] + raw.get("dur", 0), raw.get("args", {})
                )
                self._events[raw.get("cat", "")].append(event)
        self.spans = [event for event in self.of("user_annotation") if event.name in PHASES]
        self._span_starts = [span.start for span in self.spans]
        # On CUDA the backward pass has a thread of its own. Any other thread is feeding the next batch.
        autograd = {
            event.thread for event in self._events["cpu_op"] if event.name.startswith("autograd::engine")
        }
        self._step_threads = {span.thread for span in self.spans} | autograd

    def of(self, *categories: str) -> list[Event]:
        """In order of time, an enclosing event before those inside it."""
        events = (event for category in categories for event in self._events[category])
        return sorted(events, key=lambda event: (event.start, -event.end))

    def holds_up_the_step(self, event: Event) -> bool:
        return event.thread in self._step_threads

    def phase_of(self, event: Event) -> str | None:
        """Of an event on the host; None between phases."""
        if not self.holds_up_the_step(event):
            return "data"
        position = bisect.bisect_right(self._span_starts, event.start) - 1
        return (
            self.spans[position].name if position >= 0 and event.start <= self.spans[position].end else None
        )

    def operators(self) -> list[Event]:
        """Those that Python or autograd called, without the ones that they call in turn."""
        return list(outermost(event for event in self.of("cpu_op") if event.name.startswith("aten::")))


def outermost(events: Iterable[Event]) -> Iterator[Event]:
    busy_until: dict[Any, float] = {}
    for event in events:
        if event.start >= busy_until.get(event.thread, event.start):
            busy_until[event.thread] = event.end
            yield event


def covered_ms(events: Sequence[Event]) -> float:
    """The time in which at least one of the events runs, so that overlapping streams count once."""
    total, reached = 0.0, -float("inf")
    for event in sorted(events, key=lambda event: event.start):
        total += max(0.0, event.end - max(event.start, reached))
        reached = max(reached, event.end)
    return total / 1000
