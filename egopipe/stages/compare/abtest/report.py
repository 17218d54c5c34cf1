"""An A/B test's result in words and tables, for the terminal and for `report.html`."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import LogFormatter, MaxNLocator
from rich.text import Text

from egopipe.report.page import figure_uri, new_figure, write_page
from egopipe.report.tables import Rows, Terminal, as_text, print_rows, provenance_rows

Result = Mapping[str, Any]

METRICS = {
    "heldout_loss": "held-out loss",
    "action_error": "action error",
    "success_rate": "success rate",
    "score": "score",
}
MOODS = {"better": "good", "equivalent": "good", "worse": "bad", "inconclusive": "open"}
_FORMS = {"success_rate": ("{:.1%}", "{:+.1%}"), "score": ("{:.3f}", "{:+.3f}")}  # a figure, and a difference
_STYLES = {"good": "bold green", "bad": "bold red", "open": "bold"}


@dataclass(frozen=True)
class ReportSection:
    title: str
    rows: Rows
    finding: str
    mood: str = "open"
    note: str = ""


def sections(result: Result) -> dict[str, ReportSection]:
    """Those that apply, in the order in which they are shown."""
    optional = {
        "rollouts": _rollouts,
        "step_time": _step_time,
        "numerics": _numerics,
        "augmentation": _augmentation,
    }
    return {"seeds": _simulated_seeds(result) if result.get("simulation") else _seeds(result)} | {
        key: build(result[key]) for key, build in optional.items() if result[key]
    }


def difference_rows(result: Result) -> Rows:
    rows = [
        [key, as_text(values["a"]), as_text(values["b"])] for key, values in result["differences"].items()
    ]
    return [["setting", "a", "b"], *(rows or [["none: the arms are the same run", "", ""]])]


def conclusion(result: Result) -> str:
    verdict, rows = result["verdict"], result["seeds"]
    unit = " points" if result["metric"] == "success_rate" else "%"
    opening = {
        "better": "b is better than a.",
        "worse": "b is worse than a.",
        "equivalent": f"The arms are equivalent within {100 * result['margin']:g}{unit}.",
        "inconclusive": "Inconclusive.",
    }[verdict]
    if ratio := result["ratio"]:
        change = _interval(ratio, "{:+.2%}", offset=-1)
        evidence = f"Against a, b's {METRICS[result['metric']]} is {change} over {len(rows)} seed(s)."
        evidence += _against_holding_still(result)
    elif result["difference"]:
        evidence = _simulated_evidence(result)
        if result["seeds_needed"] is None and verdict == "inconclusive":
            return f"{opening} {evidence} Neither arm scores, so there is nothing to compare."
    else:
        counts = [sum(row[arm] is None for row in rows) for arm in "ab"]
        evidence = f"Of {len(rows)} seed(s), a diverged with {counts[0]} and b with {counts[1]}."
    if verdict != "inconclusive":
        return f"{opening} {evidence}"
    if result["seeds_needed"] is None:
        return f"{opening} {evidence} Lower the learning rate until at least one arm is stable."
    too_few = " Fewer than three seeds never give a verdict." if len(rows) < 3 else ""
    return f"{opening} {evidence}{too_few} About {result['seeds_needed']:,} seeds are needed in all."


def _simulated_evidence(result: Result) -> str:
    metric, simulation = result["metric"], result["simulation"]
    own, change = _FORMS[metric]
    a, b = (own.format(np.mean(simulation[metric][arm])) for arm in "ab")
    gap = _interval(result["difference"], change)
    if metric == "success_rate":  # a percent sign would read as a share of a's rate
        gap = re.sub(r"([+-][0-9.]+)%", r"\1 points", gap)
    return (
        f"In {simulation['env']}, a's {METRICS[metric]} is {a} and b's is {b}. b minus a is {gap} over "
        f"{len(result['seeds'])} seed(s) of {simulation['episodes']:,} episode(s)."
    )


def _against_holding_still(result: Result) -> str:
    """One arm may be better than the other while both are worse than doing nothing."""
    still, losers = _losers_to_holding_still(result)
    if still is None:
        return ""
    finding = {"": "both arms beat", "ab": "neither arm beats"}.get(losers, f"{losers} does not beat")
    return f" Holding still has an error of {still:.3g}, which {finding}."


def _losers_to_holding_still(result: Result) -> tuple[float | None, str]:
    """Return the error of holding still, if it was taken, and the arms whose mean error is no lower."""
    if (still := (result["action_error"] or {}).get("hold_still")) is None:
        return None, ""
    errors = {arm: [row[arm] for row in result["seeds"] if row[arm] is not None] for arm in "ab"}
    return still, "".join(arm for arm, own in errors.items() if not own or np.mean(own) >= still)


def print_comparison(result: Result) -> None:
    console = Terminal()
    print_rows(console, f"{result['name']}: settings that differ", difference_rows(result))
    for section in sections(result).values():
        print_rows(console, section.title, section.rows)
        console.print(
            Text(section.note), Text(section.finding, _STYLES[section.mood]), sep="\n", soft_wrap=True
        )
        console.print()
    generated = " The data is generated." if result["generated_data"] else ""
    found = "; ".join(result["regressions"]) or "none"
    verdict = f"Verdict: {result['verdict']}.{_against_holding_still(result)}"
    console.print(Text(f"{verdict} Regressions: {found}.{generated}", "bold"), soft_wrap=True)


def _seeds(result: Result) -> ReportSection:
    rows = [["seed", "a", "b", "b - a"]]
    for row in result["seeds"]:
        cells = [_figure(row, arm) for arm in "ab"]
        rows.append(
            [str(row["seed"]), *cells, "" if row["difference"] is None else f"{row['difference']:+.4g}"]
        )
    if result["difference"]:
        rows.append(["mean", "", "", _interval(result["difference"], "{:+.3g}")])
    still, losers = _losers_to_holding_still(result)
    if still is not None:
        rows.append(["hold still", f"{still:.5g}", f"{still:.5g}", ""])
    note = "Held-out loss is not task success: only rollouts on the robot measure that."
    if basis := result["action_error"]:
        places = "; ".join(
            f"the first {each['frames']} frames of each chunk in {len(each['episodes'])} held-out episode(s) "
            f"of {each['dataset']}"
            for each in basis["taken_on"]
        )
        note = (
            f"The losses are not comparable, since the arms differ in {', '.join(basis['because'])}. "
            f"These are mean absolute errors in the units of the recordings, over {places}. Like held-out "
            "loss, action error is not task success."
        )
    title = f"{METRICS[result['metric']].capitalize()} by seed"
    mood = "open" if "b" in losers and result["verdict"] != "worse" else MOODS[result["verdict"]]
    return ReportSection(title, rows, conclusion(result), mood, note)


def _simulated_seeds(result: Result) -> ReportSection:
    simulation, seeds = result["simulation"], result["seeds"]
    columns = [["seed", *(str(row["seed"]) for row in seeds), "mean", "95% from", "to"]]
    for metric in sorted(filter(simulation.get, _FORMS), key=lambda name: name != result["metric"]):
        entry, (own, change) = simulation[metric], _FORMS[metric]
        for arm in "ab":
            cells = [_figure({**row, arm: x}, arm, own) for row, x in zip(seeds, entry[arm], strict=True)]
            mean = "" if None in entry[arm] else own.format(np.mean(entry[arm]))
            columns.append([f"{METRICS[metric]} of {arm}", *cells, mean, "", ""])
        pairs = zip(entry["a"], entry["b"], strict=True)
        changes = ["" if None in (a, b) else change.format(b - a) for a, b in pairs]
        ends = [(entry["difference"] or {}).get(key) for key in ("mean", "low", "high")]
        columns.append(["b - a", *changes, *("" if end is None else change.format(end) for end in ends)])
    note = (
        f"Each seed's two models play the same {simulation['episodes']:,} start(s), and no two seeds share "
        "any. The interval counts training seeds, not episodes."
    )
    title = f"{METRICS[result['metric']].capitalize()} by seed"
    rows = [list(row) for row in zip(*columns, strict=True)]
    return ReportSection(title, rows, conclusion(result), MOODS[result["verdict"]], note)


def _figure(row: Result, arm: str, form: str = "{:.5g}") -> str:
    if row[arm] is not None:
        return form.format(row[arm])
    step = row[f"{arm}_diverged_at_step"]
    return "actions not finite" if step is None else f"diverged at step {step}"


def _rollouts(entry: Result) -> ReportSection:
    rows = [["arm", "successes", "rate"]]
    for arm in "ab":
        own = entry[arm]
        rate = _interval({**own, "mean": own["rate"]}, "{:.0%}")
        rows.append([arm, f"{own['successes']} of {own['rollouts']}", rate])
    opening = {
        "better": "b succeeds more often than a",
        "worse": "b succeeds less often than a",
        "inconclusive": "These rollouts do not tell the arms apart",
    }[entry["verdict"]]
    finding = f"{opening}: b's rate less a's is {_interval(entry['difference'], '{:+.0%}')}."
    note = f"Wilson's and Newcombe's intervals. Fisher's exact test gives p = {entry['p_value']:.2g}."
    return ReportSection("Success on the robot", rows, finding, MOODS[entry["verdict"]], note)


def _step_time(entry: Result) -> ReportSection:
    rows = [["arm", "median step"], *([arm, f"{ms:.1f} ms"] for arm, ms in entry["step_ms"].items())]
    finding = f"b's step takes {_interval(entry['ratio'], '{:.2f}')} times as long as a's."
    order = "taking turns" if entry["alternated"] else "one after the other, as both do not fit the device"
    note = (
        f"Whole steps with the loader, after warm-up and compiling, on {entry['threads']} thread(s). "
        f"Timed in {len(entry['rounds_ms']['a'])} rounds apart from the trainings, with the arms {order}."
    )
    return ReportSection("Step time", rows, finding, note=note)


def _numerics(entry: Result) -> ReportSection:
    limits, rows = entry["limits"], [["figure", "value", "limit"]]
    for key, form, limit in (
        ("relative_loss_difference", "{:.1e}", "at most {:g}"),
        ("gradient_cosine", "{:.9f}", "at least {:g}"),
        ("gradient_norm_ratio", "{:.7f}", "within {:g} of 1"),
    ):
        value = "not finite" if entry[key] is None else form.format(entry[key])
        rows.append([key.replace("_", " "), value, limit.format(limits[key])])
    finding = (
        "The arms compute the same step." if entry["agrees"] else "The arms do not compute the same step."
    )
    precisions = " and ".join(dict.fromkeys(entry.get("precisions", ["float32"])))
    note = f"The first step in {precisions}, from the same weights, batch and noise, without dropout."
    return ReportSection("Numerics", rows, finding, "good" if entry["agrees"] else "bad", note)


def _augmentation(entry: Result) -> ReportSection:
    rows = [["statistic", "of", "distance", "bound", "p", "corrected", ""]]
    for test in sorted(entry["tests"], key=lambda test: test["kind"]):
        distances = [f"{test[key]:.3f}" for key in ("distance", "distance_bound")]
        p_values = [f"{test[key]:.2g}" for key in ("p_value", "corrected_p_value")]
        rows.append([test["statistic"], test["kind"], *distances, *p_values, "differs" * test["differs"]])
    count, differing = len(entry["tests"]), sum(test["differs"] for test in entry["tests"])
    finding, mood = f"None of {count} tests tells the arms' augmentation apart.", "good"
    if differing:
        why = "although it should match" if entry["should_match"] else "as their settings do"
        finding = f"The arms' augmentation differs in {differing} of {count} tests, {why}."
        mood = "bad" if entry["should_match"] else "open"
    note = (
        "Kolmogorov-Smirnov tests of how a stored frame's statistics change, for one image and as the spread "
        f"within a batch, over {entry['samples']:,} independent batches an arm. A distance above "
        f"{entry['critical_distance']:.3f} counts as a difference, which gives a {entry['alpha']:.0%} chance "
        "of any false alarm. The true distance lies below the bound."
    )
    return ReportSection("Augmentation", rows, finding, mood, note)


def _interval(interval: Result, form: str, offset: float = 0) -> str:
    def shown(key: str) -> str:
        value = interval[key] + offset
        return form.format(value) if abs(value) < 1e4 else f"{value:+.1e}{' times' if offset else ''}"

    if interval["low"] is None:
        return shown("mean")
    return f"{shown('mean')} (95% interval {shown('low')} to {shown('high')})"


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
        differences=difference_rows(result),
        sections=sections(result),
        plots=plots,
        provenance=provenance_rows(result["provenance"]),
    )


def _seed_plots(result: Result, curves: Curves) -> str:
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
        return figure_uri(figure)


def _simulation_plots(result: Result) -> str:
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
        return figure_uri(figure)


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


def _timing_plot(entry: Result) -> str:
    with new_figure(10, 2) as figure:
        axes = figure.subplots()
        for arm, rounds in entry["rounds_ms"].items():
            axes.plot(range(1, len(rounds) + 1), rounds, "o-", color=_COLOURS[arm], markersize=4, label=arm)
        axes.set(
            xlabel="round", ylabel="ms a step", ylim=(0, 1.15 * max(map(max, entry["rounds_ms"].values())))
        )
        axes.legend(ncols=2, loc="lower right")
        return figure_uri(figure)


def _augmentation_plots(entry: Result) -> str:
    """Each statistic's distribution functions: the KS distance is the widest gap between the arms' lines."""
    tests = {(test["statistic"], test["kind"]): test for test in entry["tests"]}
    names = list(dict.fromkeys(name for name, _ in tests))
    with new_figure(10, 5.6) as figure:
        panels = figure.subplots(-(-len(names) // 4), 4, sharey=True)
        for axes, name in zip(panels.flat, names, strict=False):
            for kind, style, label in (("image", "-", "per image"), ("spread", ":", "spread in a batch")):
                for arm, values in zip("ab", tests[name, kind]["percentiles"], strict=True):
                    shares = np.linspace(0, 1, len(values))
                    axes.plot(
                        values, shares, style, color=_COLOURS[arm], linewidth=1.3, label=f"{arm}, {label}"
                    )
            differs = tests[name, "image"]["differs"] or tests[name, "spread"]["differs"]
            axes.set_title(name, color=_RED if differs else _INK, fontsize=9)
            axes.xaxis.set_major_locator(MaxNLocator(4))
        figure.legend(*axes.get_legend_handles_labels(), loc="outside upper right", ncols=4)
        figure.supxlabel("change from the stored frame", fontsize=9)
        figure.supylabel("share of samples below", fontsize=9)
        return figure_uri(figure)
