"""An A/B test's `result.json` in words and tables, for the terminal and the page."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rich.console import Console
from rich.text import Text

from egopipe.report.tables import Rows, as_text, print_rows

Result = Mapping[str, Any]

METRICS = {"heldout_loss": "held-out loss", "action_error": "action error"}
MOODS = {"better": "good", "equivalent": "good", "worse": "bad", "inconclusive": "open"}
_STYLES = {"good": "bold green", "bad": "bold red", "open": "bold"}


@dataclass(frozen=True)
class Section:
    title: str
    rows: Rows
    finding: str
    mood: str = "open"
    note: str = ""


def sections(result: Result) -> dict[str, Section]:
    """Those that apply, in the order in which they are shown."""
    optional = {
        "rollouts": _rollouts,
        "step_time": _step_time,
        "numerics": _numerics,
        "augmentation": _augmentation,
    }
    return {"seeds": _seeds(result)} | {
        key: build(result[key]) for key, build in optional.items() if result[key]
    }


def difference_rows(result: Result) -> Rows:
    rows = [
        [key, as_text(values["a"]), as_text(values["b"])] for key, values in result["differences"].items()
    ]
    return [["setting", "a", "b"], *(rows or [["none: the arms are the same run", "", ""]])]


def conclusion(result: Result) -> str:
    verdict, rows = result["verdict"], result["seeds"]
    opening = {
        "better": "b is better than a.",
        "worse": "b is worse than a.",
        "equivalent": f"The arms are equivalent within {100 * result['margin']:g}%.",
        "inconclusive": "Inconclusive.",
    }[verdict]
    if ratio := result["ratio"]:
        change = _interval(ratio, "{:+.2%}", offset=-1)
        evidence = f"Against a, b's {METRICS[result['metric']]} is {change} over {len(rows)} seed(s)."
    else:
        counts = [sum(row[arm] is None for row in rows) for arm in "ab"]
        evidence = f"Of {len(rows)} seed(s), a diverged with {counts[0]} and b with {counts[1]}."
    if verdict != "inconclusive":
        return f"{opening} {evidence}"
    if result["seeds_needed"] is None:
        return f"{opening} {evidence} Lower the learning rate until at least one arm is stable."
    too_few = " Fewer than three seeds never give a verdict." if len(rows) < 3 else ""
    return f"{opening} {evidence}{too_few} About {result['seeds_needed']:,} seeds are needed in all."


def print_comparison(result: Result) -> None:
    console = Console()
    print_rows(console, f"{result['name']}: settings that differ", difference_rows(result))
    for section in sections(result).values():
        print_rows(console, section.title, section.rows)
        console.print(
            Text(section.note), Text(section.finding, _STYLES[section.mood]), sep="\n", soft_wrap=True
        )
        console.print()
    generated = " The data is generated." if result["generated_data"] else ""
    found = "; ".join(result["regressions"]) or "none"
    console.print(
        Text(f"Verdict: {result['verdict']}. Regressions: {found}.{generated}", "bold"), soft_wrap=True
    )


def _seeds(result: Result) -> Section:
    rows = [["seed", "a", "b", "b - a"]]
    for row in result["seeds"]:
        cells = [_figure(row, arm) for arm in "ab"]
        rows.append(
            [str(row["seed"]), *cells, "" if row["difference"] is None else f"{row['difference']:+.4g}"]
        )
    if result["difference"]:
        rows.append(["mean", "", "", _interval(result["difference"], "{:+.3g}")])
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
    return Section(title, rows, conclusion(result), MOODS[result["verdict"]], note)


def _figure(row: Result, arm: str) -> str:
    if row[arm] is not None:
        return f"{row[arm]:.5g}"
    step = row[f"{arm}_diverged_at_step"]
    return "actions not finite" if step is None else f"diverged at step {step}"


def _rollouts(entry: Result) -> Section:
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
    return Section("Success on the robot", rows, finding, MOODS[entry["verdict"]], note)


def _step_time(entry: Result) -> Section:
    rows = [["arm", "median step"], *([arm, f"{ms:.1f} ms"] for arm, ms in entry["step_ms"].items())]
    finding = f"b's step takes {_interval(entry['ratio'], '{:.2f}')} times as long as a's."
    order = "taking turns" if entry["alternated"] else "one after the other, as both do not fit the device"
    note = (
        f"Whole steps with the loader, after warm-up and compiling, on {entry['threads']} thread(s). "
        f"Timed in {len(entry['rounds_ms']['a'])} rounds apart from the trainings, with the arms {order}."
    )
    return Section("Step time", rows, finding, note=note)


def _numerics(entry: Result) -> Section:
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
    note = "The first step in float32, from the same weights, batch and noise, without dropout."
    return Section("Numerics", rows, finding, "good" if entry["agrees"] else "bad", note)


def _augmentation(entry: Result) -> Section:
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
    return Section("Augmentation", rows, finding, mood, note)


def _interval(interval: Result, form: str, offset: float = 0) -> str:
    def shown(key: str) -> str:
        value = interval[key] + offset
        return form.format(value) if abs(value) < 1e4 else f"{value:+.1e}{' times' if offset else ''}"

    if interval["low"] is None:
        return shown("mean")
    return f"{shown('mean')} (95% interval {shown('low')} to {shown('high')})"
