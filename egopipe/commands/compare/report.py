"""A comparison of model files in sentences, tables and a plot, for the terminal and the page."""

from pathlib import Path

from matplotlib.axes import Axes
from rich.text import Text

from egopipe.report.page import Chart, chart_of, new_figure, write_page
from egopipe.report.tables import Rows, Terminal, print_rows, provenance_rows
from egopipe.stages.compare.abtest.summary import METRICS, MOODS, STYLES, Result, interval_text

_VALUE_FORMS = {"success_rate": "{:.1%}", "score": "{:.3f}", "action_error": "{:.4g}"}
_COLOURS = {"better": "#2b8a57", "equivalent": "#2f6fbd", "worse": "#c5372c", "inconclusive": "#1d2430"}


def conclusion(result: Result) -> str:
    """Return the verdict on the challenger with its evidence, and with more models which is the best."""
    models, label = {each["label"]: each for each in result["models"]}, result["challenger"]
    pair = next(each for each in result["pairs"] if (each["a"], each["b"]) == ("a", label))
    ours, theirs = (f"{each} ({models[each]['file']})" for each in (label, "a"))
    unit = " points" if result["metric"] == "success_rate" else "%"
    opening = {
        "better": f"{ours} is better than {theirs}.",
        "worse": f"{ours} is worse than {theirs}.",
        "equivalent": f"{ours} and {theirs} are equivalent within {100 * result['margin']:g}{unit}.",
        "inconclusive": f"Inconclusive: {ours} cannot be told from {theirs}.",
    }[pair["verdict"]]
    own, other = (_VALUE_FORMS[result["metric"]].format(models[each]["value"]) for each in (label, "a"))
    sentences = [
        opening,
        f"The {METRICS[result['metric']]} is {own} against {other} {result['place']}.",
        f"The difference is {_change_text(result, pair)}.",
    ]
    if needed := pair.get("episodes_needed"):
        each_task = " of each task" if " tasks" in result["place"] else ""
        sentences.append(f"About {needed:,} episodes{each_task} would give a verdict.")
    if len(models) > 2:
        sentences.append(_leader_text(result))
    return " ".join(sentences)


def _leader_text(result: Result) -> str:
    if result["best"]:
        return f"{result['best']} is the best of the {len(result['models'])}."
    leader = result["ranking"][0]
    rivals = [
        pair[other]
        for pair in result["pairs"]
        for own, other, win in (("a", "b", "worse"), ("b", "a", "better"))
        if pair[own] == leader and pair["verdict"] != win
    ]
    return f"{leader} leads, but is not shown to be better than {' or '.join(rivals)}."


def _change(result: Result, pair: Result) -> tuple[dict[str, float | None], str]:
    """Return the interval that a pair's verdict rests on, with 0 for no change, and its unit."""
    if result["metric"] == "action_error":
        return {key: end if end is None else 100 * (end - 1) for key, end in pair["ratio"].items()}, "%"
    if result["metric"] == "score":
        return dict(pair["difference"]), ""
    return {key: end and 100 * end for key, end in pair["difference"].items()}, " points"


def _change_text(result: Result, pair: Result) -> str:
    change, unit = _change(result, pair)
    return interval_text(change, f"{{:+.1f}}{unit}" if unit else "{:+.3f}")


def _note(result: Result) -> str:
    note = f"{result['method']} The verdict is on these files, and not on how they were trained."
    if len(result["pairs"]) > 1:
        note += f" The {len(result['pairs'])} pairs' intervals are widened, so that they hold all together."
    return note


def _tables(result: Result) -> dict[str, Rows]:
    form, counted = _VALUE_FORMS[result["metric"]], "trials" if result["evidence"] == "trials" else "episodes"
    models = [
        [
            each["label"],
            each["file"],
            interval_text({**each, "mean": each["value"]}, form),
            f"{each['count']:,}",
        ]
        for each in result["models"]
    ]
    pairs = [
        [f"{each['b']} against {each['a']}", _change_text(result, each), each["verdict"]]
        for each in result["pairs"]
    ]
    return {
        "Models": [["model", "file", METRICS[result["metric"]], counted], *models],
        "Differences": [["pair", "difference", "verdict"], *pairs],
    }


def print_comparison(result: Result) -> None:
    console = Terminal()
    for title, rows in _tables(result).items():
        print_rows(console, title, rows)
    remarks = map(Text, (_note(result), *result["warnings"]))
    console.print(
        *remarks, Text(result["summary"], STYLES[MOODS[result["verdict"]]]), sep="\n", soft_wrap=True
    )


def write_comparison_report(path: Path, result: Result) -> None:
    write_page(
        path,
        "commands/compare/report.html",
        title=f"Comparison of {len(result['models'])} models",
        generated=result["generated_data"],
        result=result,
        mood=MOODS[result["verdict"]],
        note=_note(result),
        tables=_tables(result),
        chart=_chart(result),
        provenance=provenance_rows(
            {each["label"]: each["model_sha256"] for each in result["models"]} | result["provenance"]
        ),
    )


def _chart(result: Result) -> Chart:
    """Plot each model's value, and each one's difference from the baseline."""
    models, metric = result["models"], METRICS[result["metric"]]
    scale, percent = (100, "percent") if result["metric"] == "success_rate" else (1, "")
    with new_figure(10, 1.3 + 0.3 * len(models)) as figure:
        values, changes = figure.subplots(1, 2, sharey=True)
        for row, each in enumerate(models):
            ends = {key: each[key] and scale * each[key] for key in ("low", "high")}
            _plot_interval(values, row, {"mean": scale * each["value"], **ends}, _COLOURS["inconclusive"])
        for row, pair in enumerate(result["pairs"][: len(models) - 1], start=1):
            change, unit = _change(result, pair)
            _plot_interval(changes, row, change, _COLOURS[pair["verdict"]])
        changes.axvline(0, color=_COLOURS["inconclusive"], linewidth=0.7)
        values.set(title=metric.capitalize(), xlabel=percent, ylim=(len(models) - 0.5, -0.5))
        values.set_yticks(range(len(models)), [each["label"] for each in models])
        changes.set(title="Difference from a", xlabel={"%": "percent"}.get(unit, unit.strip()))
        return chart_of(figure)


def _plot_interval(axes: Axes, row: int, interval: Result, colour: str) -> None:
    axes.plot([interval["mean"]], [row], "o", color=colour)
    if interval["low"] is not None:
        axes.plot([interval["low"], interval["high"]], [row, row], "|-", color=colour)
