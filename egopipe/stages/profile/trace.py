"""Read a trace in Kineto's format, and attribute each event to a phase of the training step."""

import bisect
import re
from collections import Counter, defaultdict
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
        """Return whether `other` lies inside this event, on the same thread."""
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
        """List events in order of time, with an enclosing event before those inside it."""
        events = (event for category in categories for event in self._events[category])
        return sorted(events, key=lambda event: (event.start, -event.end))

    def holds_up_the_step(self, event: Event) -> bool:
        """Return whether the event ran on one of the step's threads, rather than on a loader thread."""
        return event.thread in self._step_threads

    def phase_of(self, event: Event) -> str | None:
        """Name the phase of an event on the host, or return None between phases."""
        if not self.holds_up_the_step(event):
            return "data"
        position = bisect.bisect_right(self._span_starts, event.start) - 1
        return (
            self.spans[position].name if position >= 0 and event.start <= self.spans[position].end else None
        )

    def operators(self) -> list[Event]:
        """List the operators that Python or autograd called, without the ones that they call in turn."""
        return list(outermost(event for event in self.of("cpu_op") if event.name.startswith("aten::")))


def outermost(events: Iterable[Event]) -> Iterator[Event]:
    """Yield the events that lie inside no other event of their thread. They must be sorted by time."""
    busy_until: dict[Any, float] = {}
    for event in events:
        if event.start >= busy_until.get(event.thread, event.start):
            busy_until[event.thread] = event.end
            yield event


def covered_ms(events: Sequence[Event]) -> float:
    """Return the time in which at least one of the events runs. Overlapping streams count once."""
    total, reached = 0.0, -float("inf")
    for event in sorted(events, key=lambda event: event.start):
        total += max(0.0, event.end - max(event.start, reached))
        reached = max(reached, event.end)
    return total / 1000


_LAUNCH = re.compile(r"cu(da)?(Launch(Cooperative)?Kernel|GraphLaunch)")
_WAIT = re.compile(r"cu(da)?(Stream|Device|Ctx|Event)Synchronize|cudaMemcpy$")
_VALUE_READS = ("aten::item", "aten::is_nonzero", "aten::_local_scalar_dense", "aten::nonzero", "aten::equal")
_LIBRARY_FRAME = re.compile(r"<|(.*/)?torch/|nn\.Module")
_COMPILED = ("Torch-Compiled Region", "CompiledFunction", "## Call CompiledFxGraph")
_MOSTLY_DISPATCH_US = 30  # on a CPU, a shorter operator spends more in being called than in computing
_TOP = 12


def account(trace: Trace, steps: int, on_cuda: bool) -> dict[str, Any]:
    """Sum up a trace by phase. The GPU metrics are None on a CPU, and where the trace lacks them."""
    calls = trace.of("cuda_runtime", "cuda_driver")
    phase_of_call = {call.args.get("correlation"): trace.phase_of(call) for call in calls}
    on_device: dict[str | None, list[Event]] = defaultdict(list)
    for event in trace.of("kernel", "gpu_memcpy", "gpu_memset"):
        on_device[phase_of_call.get(event.args.get("correlation"))].append(event)
    operators = trace.operators()
    launches = list(outermost(call for call in calls if _LAUNCH.match(call.name)))
    counts = [Counter(map(trace.phase_of, events)) for events in (operators, launches, syncs(trace, on_cuda))]
    # Without CUPTI, which a driver or a container may withhold, a trace holds none of the device's work.
    is_seen = on_cuda and bool(launches)

    def metrics(phases: Sequence[str]) -> dict[str, Any]:
        ops, launched, waited = (sum(count[phase] for phase in phases) / steps for count in counts)
        work = [event for phase in phases for event in on_device[phase]]
        sent = sum(event.args.get("bytes", 0) for event in work if "HtoD" in event.name)
        return {
            "kernel_launches_per_step": launched if is_seen else None,
            "ops_per_step": ops,
            "syncs_per_step": waited if is_seen == on_cuda else None,
            "host_ms": covered_ms([span for span in trace.spans if span.name in phases]) / steps,
            "device_ms": covered_ms(work) / steps if is_seen else None,
            "bytes_to_device": sent / steps if is_seen else None,
        }

    totals = metrics(PHASES)
    return totals | {
        "computing_ms": totals["device_ms"] if on_cuda else _computing_ms(trace, operators) / steps,
        "phases": {phase: metrics([phase]) for phase in PHASES},
        "top_kernels": _top(trace.of("kernel"), steps) if is_seen else None,
        "top_operators": _top(operators, steps),
    }


def syncs(trace: Trace, on_cuda: bool) -> list[Event]:
    """Find the waits for the device. On a CPU, they are the reads of a value that would wait on a GPU."""
    if on_cuda:
        events = [call for call in trace.of("cuda_runtime", "cuda_driver") if _WAIT.match(call.name)]
    else:
        events = [operator for operator in trace.operators() if operator.name in _VALUE_READS]
    return [event for event in events if trace.holds_up_the_step(event) and trace.phase_of(event)]


def sync_lines(trace: Trace, on_cuda: bool) -> list[dict[str, Any]]:
    """Count the syncs by the innermost Python function outside torch, in one step traced with stacks."""
    frames = [frame for frame in trace.of("python_function") if not _LIBRARY_FRAME.match(frame.name)]
    places: Counter[tuple[str, str | None]] = Counter()
    for sync in syncs(trace, on_cuda):
        around = next((frame.name for frame in reversed(frames) if frame.holds(sync)), "unknown")
        places[around, trace.phase_of(sync)] += 1
    return [
        {"line": line, "phase": phase, "count": count} for (line, phase), count in places.most_common(_TOP)
    ]


def peak_bytes(trace: Trace, on_cuda: bool) -> dict[str, int | None]:
    """Return the peak tensor memory of each phase. On a CPU it counts from the start of the trace."""
    peaks: dict[str, int | None] = dict.fromkeys(PHASES)
    for event in trace.of("cpu_instant_event"):
        if (
            event.name == "[memory]"
            and event.args["Device Type"] == int(on_cuda)
            and (phase := trace.phase_of(event))
        ):
            peaks[phase] = max(peaks[phase] or 0, event.args["Total Allocated"])
    return peaks


def _computing_ms(trace: Trace, operators: Sequence[Event]) -> float:
    """Return the time that a CPU step spends computing: in compiled regions and in long operators."""
    compiled = [event for event in trace.of("cpu_op", "user_annotation") if event.name.startswith(_COMPILED)]
    long = [event for event in operators if event.duration >= _MOSTLY_DISPATCH_US]
    return covered_ms([event for event in (*compiled, *long) if trace.holds_up_the_step(event)])


def _top(events: Iterable[Event], steps: int) -> list[dict[str, Any]]:
    """List the operators or kernels with the most total time, with their calls and time per step."""
    durations = defaultdict(list)
    for event in events:
        durations[event.name].append(event.duration)
    slowest = sorted(durations, key=lambda name: -sum(durations[name]))[:_TOP]
    return [
        {
            "name": name,
            "calls_per_step": len(durations[name]) / steps,
            "ms_per_step": sum(durations[name]) / steps / 1000,
        }
        for name in slowest
    ]
