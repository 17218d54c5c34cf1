"""Present a profile as sentences and tables, for the terminal and for `profile.html`."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from rich.text import Text

from egopipe.report.page import chart_of, new_figure, write_page
from egopipe.report.tables import Rows, Terminal, print_rows, provenance_rows

Result = Mapping[str, Any]

_ABSENT = "-"
_WORDING: dict[str, tuple[str, Callable[[Any], str]]] = {
    "step_ms": ("step, ms (profiler off)", "{:.1f}".format),
    "roofline_ms": ("roofline estimate, ms", "{:.1f}".format),
    "bound": ("bound by", str),
    "data_wait_share": ("waiting for data", "{:.1%}".format),
    "host_ms": ("host ms (traced)", "{:.1f}".format),
    "device_ms": ("device ms", "{:.1f}".format),
    "kernel_launches_per_step": ("kernel launches", "{:,.0f}".format),
    "ops_per_step": ("operators", "{:,.0f}".format),
    "syncs_per_step": ("syncs", "{:,.0f}".format),
    "bytes_to_device": ("MB to the device", lambda size: f"{size / 1e6:.1f}"),
    "flops_per_step": ("GFLOP", lambda flops: f"{flops / 1e9:,.2f}"),
    "flops": ("GFLOP", lambda flops: f"{flops / 1e9:,.2f}"),
    "peak_memory_bytes": ("peak tensor MB", lambda size: f"{size / 1e6:,.0f}"),
}
_COMPILATION = {
    "seconds": "compile time, s",
    "graphs": "graphs",
    "graph_breaks": "graph breaks",
    "recompiles": "recompiles",
    "fallbacks": "fallbacks to eager",
    "payback_step": "pays back at step",
}


def headline(result: Result) -> str:
    launches = result["kernel_launches_per_step"]
    calls = (
        f"{result['ops_per_step']:,.0f} operators" if launches is None else f"{launches:,.0f} kernel launches"
    )
    bound = "calling operators" if launches is None and result["bound"] == "launches" else result["bound"]
    limit = result.get("roofline_ms")  # None on a CPU, and absent from the oldest profiles
    return (
        f"The {result['variant']} step takes {result['step_ms']:.1f} ms on {result['provenance']['device']}, "
        f"with {calls}{'' if bound == 'unknown' else f', and is bound by {bound}'}."
        + (f" At the device's limits, these kernels would take about {limit:.1f} ms." if limit else "")
    )


def remarks(result: Result) -> list[str]:
    skipped = [f"The {name} step was not measured: {why}" for name, why in result["skipped_variants"].items()]
    return [*result["advice"], *skipped]


def variant_rows(result: Result) -> Rows:
    variants = result["variants"].values()
    rows = [["per step", *result["variants"]]]
    rows += [[_WORDING[key][0], *(_cell(each, key) for each in variants)] for key in _measured(result)]
    if any(each["compilation"] for each in variants):
        for key, label in _COMPILATION.items():
            values = [(each["compilation"] or {}).get(key) for each in variants]
            rows.append([label, *(_ABSENT if value is None else f"{value:,.0f}" for value in values)])
    return rows


def phase_rows(result: Result) -> Rows:
    keys = _measured(result["phases"]["forward"])
    rows = [[phase, *(_cell(metrics, key) for key in keys)] for phase, metrics in result["phases"].items()]
    return [["phase", *(_WORDING[key][0] for key in keys)], *rows]


def top_rows(result: Result) -> Rows:
    top = result["top_kernels"] or result["top_operators"]
    rows = [
        [each["name"][:120], f"{each['calls_per_step']:,.0f}", f"{each['ms_per_step']:.2f}"] for each in top
    ]
    return [["kernel" if result["top_kernels"] else "operator", "calls a step", "ms a step"], *rows]


def roofline_rows(result: Result) -> Rows:
    rows = [[kind, f"{ms:.1f}"] for kind, ms in (result["roofline_ms_by_kind"] or {}).items()]
    return [["kernels", "estimated ms a step"], *rows] if rows else []


def sync_rows(result: Result) -> Rows:
    rows = [
        [name, each["phase"], each["line"], f"{each['count']:,}"]
        for name, metrics in result["variants"].items()
        for each in metrics["sync_lines"]
    ]
    return [["variant", "phase", "function", "times a step"], *rows] if rows else []


def print_profile(result: Result) -> None:
    console = Terminal()
    print_rows(console, "Variants", variant_rows(result))
    print_rows(console, f"Phases of the {result['variant']} step", phase_rows(result))
    console.print(Text(headline(result), "bold"))
    for line in [*remarks(result), *(["The data is generated."] if result["generated_data"] else [])]:
        console.print(Text(line))


def _measured(metrics: Result) -> list[str]:
    """Return the keys of the metrics that have a value, in display order."""
    return [key for key in _WORDING if metrics.get(key) is not None]


def _cell(metrics: Result, key: str) -> str:
    return _ABSENT if metrics[key] is None else _WORDING[key][1](metrics[key])


def write_profile_page(path: Path, result: Result) -> None:
    on_gpu = result["device_ms"] is not None
    with new_figure(11, 1.6 + 0.45 * len(result["variants"])) as figure:
        steps, times, calls = figure.subplots(1, 3, sharey=True)
        _plot_step_times(steps, result)
        _plot_phases(times, result, "device_ms" if on_gpu else "host_ms")
        _plot_phases(calls, result, "kernel_launches_per_step" if on_gpu else "ops_per_step")
        times.set_title(f"{'Device' if on_gpu else 'Host'} ms by phase, traced")
        calls.set_title(f"{'Kernel launches' if on_gpu else 'Operators'} by phase")
        figure.legend(
            *calls.get_legend_handles_labels(), loc="outside lower right", ncols=len(result["phases"])
        )
        plots = chart_of(figure)
    write_page(
        path,
        "stages/profile/report.html",
        title=f"Profile of {result['run']}",
        generated=result["generated_data"],
        result=result,
        on_gpu=on_gpu,
        plots=plots,
        headline=headline(result),
        remarks=remarks(result),
        variant_rows=variant_rows(result),
        phase_rows=phase_rows(result),
        top_rows=top_rows(result),
        roofline=roofline_rows(result),
        syncs=sync_rows(result),
        made_with=provenance_rows(result["provenance"]),
    )


def _plot_step_times(axes: Axes, result: Result) -> None:
    for row, metrics in enumerate(result["variants"].values()):
        axes.barh(row, metrics["step_ms"], color="#b9c6d8")
        axes.plot(metrics["timed_steps_ms"], [row] * len(metrics["timed_steps_ms"]), "|", color="#1d2430")
    axes.set_yticks(range(len(result["variants"])), list(result["variants"]))
    axes.set_title("Step ms, profiler off: median and each step")
    axes.invert_yaxis()


def _plot_phases(axes: Axes, result: Result, key: str) -> None:
    left = np.zeros(len(result["variants"]))
    for phase in result["phases"]:
        widths = [metrics["phases"][phase][key] for metrics in result["variants"].values()]
        axes.barh(range(len(left)), widths, left=left, label=phase)
        left += widths
