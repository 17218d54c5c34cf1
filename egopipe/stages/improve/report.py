"""Success by round as a file, a table and a page."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rich.text import Text

from egopipe.base.files import write_json
from egopipe.report.page import Chart, chart_of, new_figure, write_page
from egopipe.report.tables import Rows, Terminal, print_rows
from egopipe.stages.train.rounds import best_round, model_after

Result = Mapping[str, Any]

FORMAT_VERSION = 1


def write_rounds(
    file: Path,
    page: Path,
    *,
    run: str,
    attempts: Sequence[Result],
    tested: Result | None,
    differing: Sequence[str],
) -> None:
    """Write the result. Each model is measured by its own attempts, and the run's also by `tested`.

    `differing` names the settings in which that test is unlike the attempts.
    """
    rounds = [{"round": number, **_success(each)} for number, each in enumerate(attempts)]
    test = _success(tested) if tested and tested["success_rate"] is not None else None
    kept = best_round(attempts)
    summary, mood = _conclusion(rounds, kept, test, differing)
    result = {
        "format_version": FORMAT_VERSION,
        "run": run,
        "rounds": rounds,
        "kept": kept,
        "test": test,
        "summary": summary,
        "mood": mood,
    }
    write_json(file, result)
    write_page(
        page,
        "stages/improve/report.html",
        title=f"Rounds of {run}",
        generated=attempts[0]["generated_data"],
        result=result,
        chart=_plot(rounds, kept),
        rows=_rows(result),
    )


def print_rounds(result: Result) -> None:
    console = Terminal()
    print_rows(console, f"Rounds of {result['run']}", _rows(result))
    console.print(Text(result["summary"]), soft_wrap=True)


def _success(result: Result) -> dict[str, Any]:
    return {
        "episodes": len(result["episodes"]),
        "takeovers": result.get("takeovers", 0),
        "success_rate": result["success_rate"],
        "success_interval": result["success_interval"],
    }


def _conclusion(
    rounds: Sequence[Result], kept: int, test: Result | None, differing: Sequence[str]
) -> tuple[str, str]:
    """Return a few sentences on the start and the run's model, and "good", "bad" or "open"."""
    start = rounds[0]
    if not kept:
        return f"No round reached the start's {start['success_rate']:.0%}, so the run keeps the start.", "bad"
    text = f"The run keeps {model_after(kept)}"
    text += ", as later ones did worse." if kept < len(rounds) - 1 else "."
    if test is None:
        return f"{text} To test it, add a rollout section.", "open"
    text += f" Its success is {test['success_rate']:.0%}, and the start's was {start['success_rate']:.0%}"
    remedy = "Run egopipe compare to tell the gain."
    if differing:
        return (
            f"{text} in another test: improve and rollout differ in {', '.join(differing)}. {remedy}",
            "open",
        )
    if start["takeovers"]:
        return f"{text} or more, as the expert cut attempts short. {remedy}", "open"
    if test["success_interval"][0] > start["success_interval"][1]:
        return f"{text}, so the policy has improved.", "good"
    if test["success_interval"][1] < start["success_interval"][0]:
        return f"{text}, so the policy has become worse.", "bad"
    return f"{text}. The intervals overlap, so no gain is shown. {remedy}", "open"


def _rows(result: Result) -> Rows:
    def row(model: str, measured: Result, episodes: str) -> list[str]:
        low, high = measured["success_interval"]
        success = f"{measured['success_rate']:.1%} ({low:.1%} to {high:.1%})"
        return [model, success, f"{measured['episodes']:,} {episodes}", f"{measured['takeovers']:,}"]

    rows = [["model", "success (95% interval)", "measured on", "with a takeover"]]
    for number, each in enumerate(result["rounds"]):
        name = f"after round {number}" if number else "the start"
        rows.append(row(f"{name} (kept)" if number == result["kept"] else name, each, "attempts"))
    if result["test"]:
        rows.append(row("the kept one", result["test"], "test episodes"))
    has_takeovers = any(each["takeovers"] for each in result["rounds"])
    return rows if has_takeovers else [each[:-1] for each in rows]


def _plot(rounds: Sequence[Result], kept: int) -> Chart:
    numbers, rates = [each["round"] for each in rounds], [100 * each["success_rate"] for each in rounds]
    low, high = ([100 * each["success_interval"][end] for each in rounds] for end in (0, 1))
    with new_figure(7, 3.2) as figure:
        axes = figure.subplots()
        axes.vlines(numbers, low, high, color="C0", alpha=0.4, linewidth=4, label="95% interval")
        axes.plot(numbers, rates, "o-", color="C0", clip_on=False)
        axes.plot(kept, rates[kept], "*", color="C1", markersize=14, clip_on=False, label="the run's model")
        axes.set(xlabel="rounds learned", ylabel="unaided success (%)", xticks=numbers, ylim=(0, 100))
        axes.legend(loc="lower right")
        return chart_of(figure)
