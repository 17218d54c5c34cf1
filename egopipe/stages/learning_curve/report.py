"""The metrics of a training's snapshots as a file, a table and a plot."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from rich.text import Text

from egopipe.base.files import write_json
from egopipe.report.page import Chart, chart_of, new_figure, write_page
from egopipe.report.tables import Rows, Terminal, print_rows

Result = Mapping[str, Any]

FORMAT_VERSION = 1
_BLUE, _ORANGE = "#2f6fbd", "#d9730d"


def write_curves(file: Path, page: Path, *, run: str, training: str, results: Mapping[int, Result]) -> None:
    curves: dict[str, list[dict[str, Any]]] = {}
    for step, own in results.items():
        for name, metrics in _metrics(own):
            curves.setdefault(name, []).append({"step": step, **metrics})
    warnings = (
        entry["warning"]
        for own in results.values()
        for entry in own.get("datasets", {}).values()
        if entry["episodes_are"] != "unseen"
    )
    result = {
        "format_version": FORMAT_VERSION,
        "run": run,
        "training": training,
        "steps": list(results),
        "curves": curves,
        "summary": " ".join(_conclusion(name, curve) for name, curve in curves.items()),
        "warnings": list(dict.fromkeys(warnings)),
        "generated_data": any(own["generated_data"] for own in results.values()),
    }
    write_json(file, result)
    write_page(
        page,
        "stages/learning_curve/report.html",
        title=f"Snapshots of {run}",
        generated=result["generated_data"],
        result=result,
        chart=_plot(curves),
        rows=_rows(result),
        page=page.name,
    )


def print_curves(result: Result) -> None:
    console = Terminal()
    print_rows(console, f"Snapshots of {result['run']}, training {result['training']}", _rows(result))
    for line in (*(f"Warning: {warning}" for warning in result["warnings"]), result["summary"]):
        console.print(Text(line), soft_wrap=True)


def _metrics(result: Result) -> Iterator[tuple[str, dict[str, Any]]]:
    for name, entry in result.get("datasets", {}).items():
        policy, still = (entry["errors"][actor]["mean"] for actor in ("policy", "hold_still"))
        yield f"action error on {name}", {"value": policy, "hold_still": still}
    for name, key, interval in (
        ("score", "score", "score_interval"),
        ("success rate", "success_rate", "success_interval"),
    ):
        if result.get(key) is not None:
            yield name, {"value": result[key], "interval": result[interval]}


def _conclusion(name: str, curve: list[dict[str, Any]]) -> str:
    is_error = "hold_still" in curve[0]
    best = (min if is_error else max)(curve, key=lambda point: point["value"])
    finding = f"The best {name} is {best['value']:.3g}, at step {best['step']:,}"
    if is_error:
        return f"{finding}, against {best['hold_still']:.3g} for holding still."
    low = (best["interval"] or [best["value"]])[0]
    close = [
        f"{each['step']:,}" for each in curve if each is not best and (each["interval"] or [low])[-1] >= low
    ]
    if close:
        return f"{finding}; its interval overlaps that of step {', '.join(close)}."
    return f"{finding}."


def _rows(result: Result) -> Rows:
    def cell(point: Result | None) -> str:
        if point is None:
            return ""
        if "hold_still" in point:
            return f"{point['value']:.3g} (holding still: {point['hold_still']:.3g})"
        reach = " ({:.3f} to {:.3f})".format(*point["interval"]) if point["interval"] else ""
        return f"{point['value']:.3f}{reach}"

    columns = [{point["step"]: point for point in curve} for curve in result["curves"].values()]
    return [
        ["step", *result["curves"]],
        *([str(step), *(cell(each.get(step)) for each in columns)] for step in result["steps"]),
    ]


def _plot(curves: Mapping[str, list[dict[str, Any]]]) -> Chart:
    with new_figure(10, 3.5) as figure:
        panels = figure.subplots(1, len(curves), squeeze=False)[0]
        for axes, (name, curve) in zip(panels, curves.items(), strict=True):
            steps = [point["step"] for point in curve]
            axes.plot(steps, [point["value"] for point in curve], "o-", color=_BLUE, label="policy")
            if "hold_still" in curve[0]:
                axes.plot(
                    steps, [point["hold_still"] for point in curve], ".--", color=_ORANGE, label="hold still"
                )
            else:
                low, high = zip(*(point["interval"] or [point["value"]] * 2 for point in curve), strict=True)
                axes.fill_between(
                    steps, low, high, color=_BLUE, alpha=0.15, linewidth=0, label="95% interval"
                )
            axes.set(title=name[0].upper() + name[1:], xlabel="step", xlim=0, ylim=min(0, axes.get_ylim()[0]))
            axes.legend()
        return chart_of(figure)
