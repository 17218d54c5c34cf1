"""A sweep in words, a table and plots, for the terminal and for `report.html`."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rich.text import Text

from egopipe.base.text import counted
from egopipe.report.page import Chart, chart_of, new_figure, plain_log_labels, write_page
from egopipe.report.tables import Rows, Terminal, as_text, print_rows

Result = Mapping[str, Any]

METRICS = {
    "heldout_loss": "held-out loss",
    "action_error": "action error",
    "hold_still": "holding still",
    "score": "score",
    "success_rate": "success",
    "step_s": "ms a step",
}
_MOST_PLOTTED = 10


def label_of(point: Result) -> str:
    return ", ".join(f"{key}={as_text(value)}" for key, value in point["values"].items())


def conclusion(result: Result) -> str:
    points = result["points"]
    count = {
        verdict: sum(each["verdict"] == verdict for each in points)
        for verdict in ("within noise", "worse", "diverged")
    }
    if count["diverged"] == len(points):
        return "Every point diverged with at least one seed. Try lower rates."
    diverged = f" {counted(count['diverged'], 'point')} diverged." if count["diverged"] else ""
    one_seed = ""
    if len(result["seeds"]) == 1:
        one_seed = " With one seed, any difference may be noise: set `seeds: 3` to find out."
    if _all_lose_to_holding_still(result):
        closest = min((each for each in points if not each["diverged"]), key=_error_ratio)
        return (
            f"No point beats holding still. The closest has an action error of {closest['action_error']:.3g} "
            f"against {closest['hold_still']:.3g}, with {label_of(closest)}.{one_seed}{diverged}"
        )
    if result["metric"] is None:
        return (
            "No metric means the same at every point, as they differ in their episodes or environments, so "
            f"none is called best.{diverged}"
        )
    best, metric = next(each for each in points if each["verdict"] == "best"), result["metric"]
    finding = f"The best {METRICS[metric]} is {best[metric]:.3g}, with {label_of(best)}."
    if metric == "score" and all(each["success_rate"] == 0 for each in points if not each["diverged"]):
        finding = f"No point ever succeeds. {finding}"
    if _error_ratio(best) >= 1:
        finding += " That point does not beat holding still in action error."
    if len(points) - count["diverged"] == 1:
        return finding + diverged
    if one_seed:
        return finding + one_seed + diverged
    others = []
    if count["within noise"]:
        others.append(f"{counted(count['within noise'], 'other point')} came within the seeds' noise of it")
    if count["worse"]:
        others.append(f"{counted(count['worse'], 'point')} did worse by more than the seeds' noise")
    return f"{finding} {', and '.join(others)}.{diverged}"


def verdict_of(result: Result) -> tuple[str, str]:
    """Return the conclusion and its mood, for the page and the site."""
    points = result["points"]
    if _all_lose_to_holding_still(result) or all(each["diverged"] for each in points):
        return conclusion(result), "bad"
    best = next((each for each in points if each["verdict"] == "best"), None)
    is_settled = all(each["verdict"] in ("best", "worse", "diverged") for each in points)
    works = best and (best["success_rate"] != 0 if result["metric"] == "score" else _error_ratio(best) < 1)
    return conclusion(result), "good" if is_settled and works else "open"


def _error_ratio(point: Result) -> float:
    """Return a point's action error over that of holding still, or 0 if they were not measured."""
    if point["action_error"] is None or point["hold_still"] is None:
        return 0
    return point["action_error"] / point["hold_still"] if point["hold_still"] else math.inf


def _all_lose_to_holding_still(result: Result) -> bool:
    """Return whether every point has a larger error than holding still, and none succeeds regardless."""
    stable = [each for each in result["points"] if not each["diverged"]]
    return bool(stable) and all(_error_ratio(each) >= 1 and not each["success_rate"] for each in stable)


def caveats(result: Result, ranges: bool) -> list[str]:
    """Return the notes that stand below the table."""
    notes = []
    if (seeds := len(result["seeds"])) > 1:
        brackets = ", with their range in brackets" if ranges else ""
        notes.append(f"Values are means over {seeds} seeds{brackets}.")
    if not result["losses_compare"]:
        notes.append("These settings change what the loss means, so do not compare losses.")
    if result["metric"] != "score":
        notes.append("Loss and action error are not task success.")
    return [*notes, "Points may have shared the machine, so step times are rough."]


def ranked(result: Result) -> list[Result]:
    """Return the points from best to worst, with those that diverged last."""
    metric, sign = result["metric"], -1 if result["metric"] == "score" else 1
    return sorted(result["points"], key=lambda each: (bool(each["diverged"]), sign * (each.get(metric) or 0)))


def point_rows(result: Result, ranges: bool) -> Rows:
    points = ranked(result)
    shown = [key for key in METRICS if any(point[key] is not None for point in points)]
    rows = [[*points[0]["values"], *(METRICS[key] for key in shown), "verdict"]]
    for point in points:
        steps = [str(run["diverged_at_step"]) for run in point["runs"] if run["diverged_at_step"] is not None]
        verdict = (
            f"diverged with {counted(len(steps), 'seed')}, at step {', '.join(steps)}"
            if steps
            else point["verdict"]
        )
        rows.append(
            [
                *map(as_text, point["values"].values()),
                *(_cell(point, key, ranges) for key in shown),
                verdict or "",
            ]
        )
    return rows


def _cell(point: Result, key: str, ranges: bool) -> str:
    """Return a point's mean of one metric as text, with the seeds' range if `ranges` is set."""

    def text(value: float) -> str:
        if key == "success_rate":
            return f"{value:.0%}"
        return f"{1000 * value:,.0f}" if key == "step_s" else f"{value:.3g}"

    if point[key] is None:
        return ""
    values = [run[key] for run in point["runs"]]
    if ranges and len(values) > 1 and key not in ("hold_still", "step_s"):
        return f"{text(point[key])} ({text(min(values))} to {text(max(values))})"
    return text(point[key])


def print_sweep(result: Result) -> None:
    """Print the means alone, since their ranges would not fit a terminal."""
    console = Terminal()
    print_rows(
        console, f"Sweep {result['name']} of the run {result['run']}", point_rows(result, ranges=False)
    )
    notes = caveats(result, ranges=False)
    if result["generated_data"]:
        notes.append("The data is generated.")
    console.print(Text(" ".join(notes)), soft_wrap=True)
    console.print(Text(conclusion(result), "bold"), soft_wrap=True)


def write_sweep_report(
    path: Path,
    result: Result,
    outcomes: Mapping[tuple[str, int], Any],
    pages: Mapping[tuple[str, int], Mapping[str, str]],
) -> None:
    """Write the page. `pages` has the file names of each trial's own pages, by title."""
    points = ranked(result)
    plotted = points[:_MOST_PLOTTED]
    labels = chart_labels(plotted)
    headings, *rows = point_rows(result, ranges=True)
    write_page(
        path,
        "stages/compare/sweep/report.html",
        title=f"Sweep {result['name']}",
        generated=result["generated_data"],
        result=result,
        verdict=verdict_of(result),
        rows=[["point", *headings], *([str(rank), *row] for rank, row in enumerate(rows, 1))],
        caveats=caveats(result, ranges=True),
        curves=_curves(plotted, labels, outcomes),
        seeds_plot=_seeds_plot(plotted, labels),
        unplotted=max(0, len(points) - _MOST_PLOTTED),
        points=[point | {"label": label_of(point)} for point in map(dict, points)],
        pages=pages,
    )


def chart_labels(points: Sequence[Result]) -> list[str]:
    """Label each point with its rank, and with the values that differ under the shortest distinct keys."""
    keys = [key for key in points[0]["values"] if len({as_text(each["values"][key]) for each in points}) > 1]
    endings = [key.rpartition(".")[2] for key in keys]
    names = {key: key if endings.count(end) > 1 else end for key, end in zip(keys, endings, strict=True)}
    return [
        f"{rank}: " + ", ".join(f"{name}={as_text(point['values'][key])}" for key, name in names.items())
        for rank, point in enumerate(points, 1)
    ]


def _curves(points: list[Result], labels: list[str], outcomes: Mapping[tuple[str, int], Any]) -> Chart:
    def losses(point: Result, key: str) -> list[float]:
        return [loss for run in point["runs"] for _, loss in outcomes[point["name"], run["seed"]][key]]

    legend = [_wrapped(label, 40) for label in labels]
    with new_figure(10, 3.6 + 0.07 * sum(len(each.splitlines()) for each in legend)) as figure:
        titles = {"loss": "Training loss", "heldout_loss": "Held-out loss"}
        for axes, (key, title) in zip(figure.subplots(1, 2), titles.items(), strict=True):
            for number, point in enumerate(points):
                for place, run in enumerate(point["runs"]):
                    curve = outcomes[point["name"], run["seed"]][key]
                    label = legend[number] if key == "loss" and place == 0 else None
                    steps, values = [each[0] for each in curve], [each[1] for each in curve]
                    axes.plot(
                        steps,
                        values,
                        "-" if key == "loss" else ".-",
                        color=f"C{number}",
                        linewidth=1,
                        label=label,
                    )
            axes.set(title=title, xlabel="step")
            # A point that diverges would flatten all other curves.
            if stable := [
                loss for point in points if not point["diverged"] for loss in losses(point, key) if loss > 0
            ]:
                axes.set(yscale="log", ylim=(min(stable) / 1.2, max(stable) * 1.2))
                plain_log_labels(axes)
        figure.legend(loc="outside lower center", ncols=3)
        return chart_of(figure)


def _seeds_plot(points: list[Result], labels: list[str]) -> Chart | None:
    shown = [
        key for key in ("heldout_loss", "action_error", "score") if any(p[key] is not None for p in points)
    ]
    if not shown:
        return None
    ticks = [_wrapped(label, 22) for label in labels]
    row_height = 0.15 + 0.16 * max(len(each.splitlines()) for each in ticks)
    with new_figure(10, 0.8 + row_height * len(points)) as figure:
        panels = figure.subplots(1, len(shown), sharey=True, squeeze=False)[0]
        for axes, key in zip(panels, shown, strict=True):
            for number, point in enumerate(points):
                values = [run[key] for run in point["runs"] if run[key] is not None]
                axes.plot(values, [number] * len(values), "o", color=f"C{number}", alpha=0.75)
                if key == "action_error" and point["hold_still"] is not None:
                    axes.plot(point["hold_still"], number, "|", color="#1d2430", markersize=14)
            legend = " (| is holding still)" if key == "action_error" else ""
            axes.set_title(METRICS[key].capitalize() + legend)
            axes.locator_params(axis="x", nbins=3)
        panels[0].set_yticks(range(len(points)), ticks)
        panels[0].set_ylim(len(points) - 0.5, -0.5)
        return chart_of(figure)


def _wrapped(label: str, width: int) -> str:
    return textwrap.fill(label, width, max_lines=4, placeholder="…", break_on_hyphens=False)
