"""Counts and times per step, read from a trace."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from egopipe.profiling.trace import PHASES, Event, Trace, covered_ms, outermost

_LAUNCH = re.compile(r"cu(da)?(Launch(Cooperative)?Kernel|GraphLaunch)")
_WAIT = re.compile(r"cu(da)?(Stream|Device|Ctx|Event)Synchronize|cudaMemcpy$")
_VALUE_READS = ("aten::item", "aten::is_nonzero", "aten::_local_scalar_dense", "aten::nonzero", "aten::equal")
_LIBRARY_FRAME = re.compile(r"<|(.*/)?torch/|nn\.Module")
_COMPILED = ("Torch-Compiled Region", "CompiledFunction", "## Call CompiledFxGraph")
_MOSTLY_DISPATCH_US = 30  # on a CPU, a shorter operator spends more in being called than in computing
_TOP = 12


def account(trace: Trace, steps: int, on_cuda: bool) -> dict[str, Any]:
    """What only a GPU has is None on a CPU."""
    calls = trace.of("cuda_runtime", "cuda_driver")
    phase_of_call = {call.args.get("correlation"): trace.phase_of(call) for call in calls}
    on_device: dict[str | None, list[Event]] = defaultdict(list)
    for event in trace.of("kernel", "gpu_memcpy", "gpu_memset"):
        on_device[phase_of_call.get(event.args.get("correlation"))].append(event)
    operators = trace.operators()
    launches = list(outermost(call for call in calls if _LAUNCH.match(call.name)))
    counts = [Counter(map(trace.phase_of, events)) for events in (operators, launches, syncs(trace, on_cuda))]

    def figures(phases: Sequence[str]) -> dict[str, Any]:
        ops, launched, waited = (sum(count[phase] for phase in phases) / steps for count in counts)
        work = [event for phase in phases for event in on_device[phase]]
        sent = sum(event.args.get("bytes", 0) for event in work if "HtoD" in event.name)
        return {
            "kernel_launches_per_step": launched if on_cuda else None,
            "ops_per_step": ops,
            "syncs_per_step": waited,
            "host_ms": covered_ms([span for span in trace.spans if span.name in phases]) / steps,
            "device_ms": covered_ms(work) / steps if on_cuda else None,
            "bytes_to_device": sent / steps if on_cuda else None,
        }

    totals = figures(PHASES)
    return totals | {
        "computing_ms": totals["device_ms"] if on_cuda else _computing_ms(trace, operators) / steps,
        "phases": {phase: figures([phase]) for phase in PHASES},
        "top_kernels": _top(trace.of("kernel"), steps) if on_cuda else None,
        "top_operators": _top(operators, steps),
    }


def syncs(trace: Trace, on_cuda: bool) -> list[Event]:
    """Where the step waits for the device. On a CPU, the reads of a tensor's value, which would on a GPU."""
    if on_cuda:
        events = [call for call in trace.of("cuda_runtime", "cuda_driver") if _WAIT.match(call.name)]
    else:
        events = [operator for operator in trace.operators() if operator.name in _VALUE_READS]
    return [event for event in events if trace.holds_up_the_step(event) and trace.phase_of(event)]


def sync_lines(trace: Trace, on_cuda: bool) -> list[dict[str, Any]]:
    """The innermost Python function outside torch around each sync, from one step traced with stacks."""
    frames = [frame for frame in trace.of("python_function") if not _LIBRARY_FRAME.match(frame.name)]
    places: Counter[tuple[str, str | None]] = Counter()
    for sync in syncs(trace, on_cuda):
        around = next((frame.name for frame in reversed(frames) if frame.holds(sync)), "unknown")
        places[around, trace.phase_of(sync)] += 1
    return [
        {"line": line, "phase": phase, "count": count} for (line, phase), count in places.most_common(_TOP)
    ]


def peak_bytes(trace: Trace, on_cuda: bool) -> dict[str, int | None]:
    """The most tensor memory in each phase. On a CPU it counts from the start of the trace."""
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
    compiled = [event for event in trace.of("cpu_op", "user_annotation") if event.name.startswith(_COMPILED)]
    long = [event for event in operators if event.duration >= _MOSTLY_DISPATCH_US]
    return covered_ms([event for event in (*compiled, *long) if trace.holds_up_the_step(event)])


def _top(events: Iterable[Event], steps: int) -> list[dict[str, Any]]:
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
