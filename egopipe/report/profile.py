"""`profile.html`."""

from pathlib import Path

import numpy as np
from matplotlib.axes import Axes

from egopipe.report import profile_text as text
from egopipe.report.page import figure_uri, new_figure, write_page
from egopipe.report.tables import provenance_rows


def write_profile_page(path: Path, result: text.Result) -> None:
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
        plots = figure_uri(figure)
    write_page(
        path,
        "profile.html",
        title=f"Profile of {result['run']}",
        generated=result["generated_data"],
        result=result,
        on_gpu=on_gpu,
        plots=plots,
        text=text,
        made_with=provenance_rows(result["provenance"]),
    )


def _plot_step_times(axes: Axes, result: text.Result) -> None:
    for row, figures in enumerate(result["variants"].values()):
        axes.barh(row, figures["step_ms"], color="#b9c6d8")
        axes.plot(figures["timed_steps_ms"], [row] * len(figures["timed_steps_ms"]), "|", color="#1d2430")
    axes.set_yticks(range(len(result["variants"])), list(result["variants"]))
    axes.set_title("Step ms, profiler off: median and each step")
    axes.invert_yaxis()


def _plot_phases(axes: Axes, result: text.Result, key: str) -> None:
    left = np.zeros(len(result["variants"]))
    for phase in result["phases"]:
        widths = [figures["phases"][phase][key] for figures in result["variants"].values()]
        axes.barh(range(len(left)), widths, left=left, label=phase)
        left += widths
