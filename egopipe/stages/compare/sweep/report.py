"""A sweep in words, a table and plots, for the terminal and for `report.html`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rich.text import Text

from egopipe.report.page import figure_uri, new_figure, plain_log_labels, write_page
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
    diverged = f" {count['diverged']} point(s) diverged." if count["diverged"] else ""
    if result["metric"] is None:
        return (
            "No metric means the same at every point, as they differ in their datasets or environments, so "
            f"none is called best.{diverged}"
        )
    best, metric = next(each for each in points if each["verdict"] == "best"), result["metric"]
    finding = f"The best {METRICS[metric]} is {best[metric]:.3g}, with {label_of(best)}."
    if len(points) - count["diverged"] == 1:
        return finding + diverged
    if len(result["seeds"]) == 1:
        return f"{finding} With one seed, any difference may be noise: set `seeds: 3` to find out.{diverged}"
    others = []
    if count["within noise"]:
        others.append(f"{count['within noise']} other point(s) lie within the seeds' noise of it")
    if count["worse"]:
        others.append(f"{count['worse']} point(s) are worse by more than the seeds' noise")
    return f"{finding} {', and '.join(others)}.{diverged}"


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
            f"diverged with {len(steps)} seed(s), at step {', '.join(steps)}" if steps else point["verdict"]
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
    console.print(Text(result["summary"], "bold"), soft_wrap=True)


def write_sweep_report(path: Path, result: Result, outcomes: Mapping[tuple[str, int], Any]) -> None:
    points = ranked(result)
    is_settled = result["best"] and all(each["verdict"] in ("best", "worse", "diverged") for each in points)
    write_page(
        path,
        "stages/compare/sweep/report.html",
        title=f"Sweep {result['name']}",
        generated=result["generated_data"],
        result=result,
        mood="good" if is_settled else "open",
        rows=point_rows(result, ranges=True),
        caveats=caveats(result, ranges=True),
        curves=_curves(points[:_MOST_PLOTTED], outcomes),
        seeds_plot=_seeds_plot(points[:_MOST_PLOTTED]),
        unplotted=max(0, len(points) - _MOST_PLOTTED),
        points=[point | {"label": label_of(point)} for point in map(dict, points)],
    )


def _curves(points: list[Result], outcomes: Mapping[tuple[str, int], Any]) -> str:
    def losses(point: Result, key: str) -> list[float]:
        return [loss for run in point["runs"] for _, loss in outcomes[point["name"], run["seed"]][key]]

    with new_figure(10, 4) as figure:
        titles = {"loss": "Training loss", "heldout_loss": "Held-out loss"}
        for axes, (key, title) in zip(figure.subplots(1, 2), titles.items(), strict=True):
            for number, point in enumerate(points):
                for place, run in enumerate(point["runs"]):
                    curve = outcomes[point["name"], run["seed"]][key]
                    label = _short(label_of(point)) if key == "loss" and place == 0 else None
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
        return figure_uri(figure)


def _seeds_plot(points: list[Result]) -> str | None:
    shown = [
        key for key in ("heldout_loss", "action_error", "score") if any(p[key] is not None for p in points)
    ]
    if not shown:
        return None
    with new_figure(10, 1 + 0.35 * len(points)) as figure:
        panels = figure.subplots(1, len(shown), sharey=True, squeeze=False)[0]
        for axes, key in zip(panels, shown, strict=True):
            for number, point in enumerate(points):
                values = [run[key] for run in point["runs"] if run[key] is not None]
                axes.plot(values, [number] * len(values), "o", color=f"C{number}", alpha=0.75)
                if key == "action_error" and point["hold_still"] is not None:
                    axes.plot(point["hold_still"], number, "|", color="#1d2430", markersize=14)
            legend = " (| is holding still)" if key == "action_error" else ""
            axes.set_title(METRICS[key].capitalize() + legend)
            axes.locator_params(axis="x", nbins=4)
        panels[0].set_yticks(range(len(points)), [_short(label_of(point)) for point in points])
        panels[0].set_ylim(len(points) - 0.5, -0.5)
        return figure_uri(figure)


def _short(label: str) -> str:
    return label if len(label) <= 45 else f"…{label[-44:]}"
