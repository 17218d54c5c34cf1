"""Success by round as a file, a table and a page."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rich.text import Text

from egopipe.base.files import write_json
from egopipe.report.page import Chart, chart_of, new_figure, write_page
from egopipe.report.tables import Rows, Terminal, print_rows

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
    """Write the result. Each model is measured by the next round's attempts, and the last one by `tested`.

    `differing` names the settings in which that test is unlike the attempts.
    """
    measured = [*attempts, *([tested] if tested and tested["success_rate"] is not None else [])]
    rounds = [
        {
            "round": number,
            "measured_by": "attempts" if number < len(attempts) else "rollout",
            "episodes": len(each["episodes"]),
            "takeovers": each.get("takeovers", 0),
            "success_rate": each["success_rate"],
            "success_interval": each["success_interval"],
        }
        for number, each in enumerate(measured)
    ]
    summary, mood = _conclusion(rounds, sum(len(each["episodes"]) for each in attempts), differing)
    result = {
        "format_version": FORMAT_VERSION,
        "run": run,
        "rounds": rounds,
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
        chart=_plot(rounds),
        rows=_rows(rounds),
    )


def print_rounds(result: Result) -> None:
    console = Terminal()
    print_rows(console, f"Rounds of {result['run']}", _rows(result["rounds"]))
    console.print(Text(result["summary"]), soft_wrap=True)


def _conclusion(rounds: Sequence[Result], attempts: int, differing: Sequence[str]) -> tuple[str, str]:
    """Return a sentence or two on the first and the last model, and "good", "bad" or "open"."""
    first, last = rounds[0], rounds[-1]
    if last["measured_by"] != "rollout":
        return (
            f"The model has learned from {attempts:,} attempts. To test it, add a `rollout` section.",
            "open",
        )
    text = f"After {attempts:,} attempts, success is {last['success_rate']:.0%}. "
    text += f"It was {first['success_rate']:.0%}"
    if differing:
        return (
            f"{text} in another test: `improve` and `rollout` differ in {', '.join(differing)}. "
            "`egopipe compare` tells the gain.",
            "open",
        )
    if first["takeovers"]:
        return f"{text} or more, as the expert cut attempts short. `egopipe compare` tells the gain.", "open"
    if last["success_interval"][0] > first["success_interval"][1]:
        return f"{text}, so the policy has improved.", "good"
    if last["success_interval"][1] < first["success_interval"][0]:
        return f"{text}, so the policy has become worse.", "bad"
    return f"{text}, and the intervals overlap.", "open"


def _rows(rounds: Sequence[Result]) -> Rows:
    has_takeovers = any(each["takeovers"] for each in rounds)
    rows = [
        ["model", "success (95% interval)", "measured on", *(["with a takeover"] if has_takeovers else [])]
    ]
    for each in rounds:
        number, (low, high) = each["round"], each["success_interval"]
        episodes = "test episodes" if each["measured_by"] == "rollout" else f"attempts of round {number + 1}"
        rows.append(
            [
                f"after round {number}" if number else "the start",
                f"{each['success_rate']:.1%} ({low:.1%} to {high:.1%})",
                f"{each['episodes']:,} {episodes}",
                *([f"{each['takeovers']:,}"] if has_takeovers else []),
            ]
        )
    return rows


def _plot(rounds: Sequence[Result]) -> Chart:
    numbers, rates = [each["round"] for each in rounds], [100 * each["success_rate"] for each in rounds]
    low, high = ([100 * each["success_interval"][end] for each in rounds] for end in (0, 1))
    with new_figure(7, 3.2) as figure:
        axes = figure.subplots()
        axes.vlines(numbers, low, high, color="C0", alpha=0.4, linewidth=4, label="95% interval")
        axes.plot(numbers, rates, "o-", color="C0", clip_on=False)
        axes.set(xlabel="rounds learned", ylabel="unaided success (%)", xticks=numbers, ylim=(0, 100))
        axes.legend(loc="lower right")
        return chart_of(figure)
