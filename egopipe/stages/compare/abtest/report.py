"""An A/B test's `report.html` and its plots."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import LogFormatter, MaxNLocator

from egopipe.report.page import Chart, chart_of, new_figure, write_page
from egopipe.report.tables import provenance_rows
from egopipe.stages.compare.abtest.summary import METRICS, Result, difference_rows, sections, verdict_of

Curves = Mapping[tuple[str, int], Sequence[Sequence[float]]]  # by arm and seed: pairs of step and loss

_COLOURS = {"a": "#d9730d", "b": "#2f6fbd"}
_INK, _GREEN, _RED = "#1d2430", "#2b8a57", "#c5372c"


def write_comparison_report(path: Path, result: Result, curves: Curves) -> None:
    seeds = _simulation_plots(result) if result["simulation"] else _seed_plots(result, curves)
    plots = {"seeds": seeds, "step_time": _timing_plot(result["step_time"])}
    if result["augmentation"]:
        plots["augmentation"] = _augmentation_plots(result["augmentation"])
    write_page(
        path,
        "stages/compare/abtest/report.html",
        title=f"A/B test {result['name']}",
        generated=result["generated_data"],
        result=result,
        verdict=verdict_of(result),
        differences=difference_rows(result),
        sections=sections(result),
        plots=plots,
        provenance=provenance_rows(result["provenance"]),
    )


def _seed_plots(result: Result, curves: Curves) -> Chart:
    with new_figure(10, 3.4) as figure:
        by_step, by_seed = figure.subplots(1, 2)
        lines = {}
        for (arm, _), curve in curves.items():
            steps, losses = np.reshape(curve, (-1, 2)).T
            (lines[arm],) = by_step.plot(steps, losses, ".-", color=_COLOURS[arm], alpha=0.7, linewidth=1)
        remark = " (not comparable)" if result["action_error"] else ""
        by_step.set(title=f"Held-out loss of each seed{remark}", xlabel="step", yscale="log")
        by_step.yaxis.set(major_formatter=LogFormatter(), minor_formatter=LogFormatter())
        by_step.legend(lines.values(), lines.keys())
        _plot_pairs(by_seed, result)
        return chart_of(figure)


def _simulation_plots(result: Result) -> Chart:
    rows, is_rate = result["seeds"], result["metric"] == "success_rate"
    scale, unit = (100, "percent") if is_rate else (1, "score")
    a, b = (scale * np.array([row[arm] for row in rows], float) for arm in "ab")
    margin = result["margin"] * (
        100 if is_rate else abs(np.nan_to_num(a).sum() / max(1, np.isfinite(a).sum()))
    )
    interval = result["difference"]
    if interval and interval["low"] is not None:
        interval = [scale * interval[key] for key in ("mean", "low", "high")]
    else:
        interval = None
    with new_figure(10, 3.4) as figure:
        by_arm, by_seed = figure.subplots(1, 2)
        by_arm.plot([0, 1], [a, b], color=_INK, alpha=0.3, linewidth=1)
        for place, (arm, own) in enumerate((("a", a), ("b", b))):
            by_arm.plot([place] * len(own), own, "o", color=_COLOURS[arm])
        by_arm.set(
            title=f"{METRICS[result['metric']].capitalize()} of each seed", ylabel=unit, xlim=(-0.5, 1.5)
        )
        by_arm.set_xticks([0, 1], ["a", "b"])
        _plot_changes(by_seed, result, b - a, interval, margin, f"{margin:.3g}")
        by_seed.set(ylabel="points" if is_rate else "difference")
        return chart_of(figure)


def _plot_pairs(axes: Axes, result: Result) -> None:
    margin, interval = 100 * result["margin"], None
    changes = [
        100 * (row["b"] / row["a"] - 1) if row["a"] and row["b"] is not None else np.nan
        for row in result["seeds"]
    ]
    if (ratio := result["ratio"]) and ratio["low"] is not None:
        interval = [100 * (min(ratio[key], 1e30) - 1) for key in ("mean", "low", "high")]
    _plot_changes(axes, result, np.array(changes), interval, margin, f"{margin:g}%")


def _plot_changes(
    axes: Axes,
    result: Result,
    changes: np.ndarray,
    interval: Sequence[float] | None,
    margin: float,
    label: str,
) -> None:
    rows = result["seeds"]
    places = np.arange(len(rows))
    axes.axhspan(-margin, margin, color=_GREEN, alpha=0.12, linewidth=0, label=f"margin of {label}")
    axes.axhline(0, color=_INK, linewidth=0.7)
    axes.plot(places, changes, "o", color=_COLOURS["b"])
    for place in places[np.isnan(changes)]:
        axes.text(
            place, 0, "diverged", color=_RED, rotation=90, ha="center", va="center", backgroundcolor="w"
        )
    if interval:
        mean, low, high = interval
        reach = [[mean - low], [high - mean]]
        axes.errorbar(len(rows), mean, reach, fmt="D", color=_INK, capsize=4, label="95% interval")
    ticks = places[:: 1 + len(rows) // 13]
    axes.set_xticks([*ticks, len(rows)], [*(str(rows[place]["seed"]) for place in ticks), "mean"])
    title = f"{METRICS[result['metric']].capitalize()} of b against a"
    axes.set(title=title, xlabel="seed", ylabel="percent", xlim=(-0.5, len(rows) + 0.5))
    axes.margins(y=0.25)
    axes.legend(loc="upper left", ncols=2)


def _timing_plot(entry: Result) -> Chart:
    with new_figure(10, 2) as figure:
        axes = figure.subplots()
        for arm, rounds in entry["rounds_ms"].items():
            axes.plot(range(1, len(rounds) + 1), rounds, "o-", color=_COLOURS[arm], markersize=4, label=arm)
        axes.set(
            xlabel="round", ylabel="ms a step", ylim=(0, 1.15 * max(map(max, entry["rounds_ms"].values())))
        )
        axes.legend(ncols=2, loc="lower right")
        return chart_of(figure)


def _augmentation_plots(entry: Result) -> Chart:
    """Plot each statistic's distribution functions. The KS distance is the widest gap between the arms."""
    tests = {(test["statistic"], test["kind"]): test for test in entry["tests"]}
    names = list(dict.fromkeys(name for name, _ in tests))
    with new_figure(10, 5.6) as figure:
        panels = figure.subplots(-(-len(names) // 4), 4, sharey=True)
        for axes, name in zip(panels.flat, names, strict=False):
            for kind, style, label in (("image", "-", "per image"), ("spread", ":", "spread in a batch")):
                for arm, values in zip("ab", tests[name, kind]["percentiles"], strict=True):
                    fractions = np.linspace(0, 1, len(values))
                    axes.plot(
                        values, fractions, style, color=_COLOURS[arm], linewidth=1.3, label=f"{arm}, {label}"
                    )
            differs = tests[name, "image"]["differs"] or tests[name, "spread"]["differs"]
            axes.set_title(name, color=_RED if differs else _INK, fontsize=9)
            axes.xaxis.set_major_locator(MaxNLocator(4))
        figure.legend(*axes.get_legend_handles_labels(), loc="outside upper right", ncols=4)
        figure.supxlabel("change from the stored frame", fontsize=9)
        figure.supylabel("fraction of samples below", fontsize=9)
        return chart_of(figure)
