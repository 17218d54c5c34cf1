"""An A/B test's result in sentences and tables, for the terminal and the page."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from rich.text import Text

from egopipe.base.text import counted
from egopipe.report.tables import Rows, Terminal, as_text, print_rows

Result = Mapping[str, Any]

METRICS = {
    "heldout_loss": "held-out loss",
    "action_error": "action error",
    "success_rate": "success rate",
    "score": "score",
}
MOODS = {"better": "good", "equivalent": "good", "worse": "bad", "inconclusive": "open"}
_FORMS = {"success_rate": ("{:.1%}", "{:+.1%}"), "score": ("{:.3f}", "{:+.3f}")}  # a value, and a difference
STYLES = {"good": "bold green", "bad": "bold red", "open": "bold"}


@dataclass(frozen=True)
class ReportSection:
    title: str
    rows: Rows
    finding: str
    mood: str = "open"
    note: str = ""


def sections(result: Result) -> dict[str, ReportSection]:
    """Return the sections that apply to this result, in the order in which they are shown."""
    optional = {
        "rollouts": _rollouts,
        "step_time": _step_time,
        "numerics": _numerics,
        "augmentation": _augmentation,
    }
    simulation = result.get("simulation")
    found = {"seeds": _simulated_seeds(result) if simulation else _seeds(result)}
    if simulation and simulation.get("tasks") and simulation["success_rate"]:
        found["tasks"] = _tasks(simulation["tasks"])
    return found | {key: build(result[key]) for key, build in optional.items() if result[key]}


def difference_rows(result: Result) -> Rows:
    rows = [
        [key, as_text(values["a"]), as_text(values["b"])] for key, values in result["differences"].items()
    ]
    return [["setting", "a", "b"], *(rows or [["none: the arms are the same run", "", ""]])]


def conclusion(result: Result) -> str:
    """Return the verdict, its evidence and, if it is inconclusive, the number of seeds needed."""
    verdict, rows = result["verdict"], result["seeds"]
    unit = " points" if result["metric"] == "success_rate" else "%"
    opening = {
        "better": "b is better than a.",
        "worse": "b is worse than a.",
        "equivalent": f"The arms are equivalent within {100 * result['margin']:g}{unit}.",
        "inconclusive": "Inconclusive.",
    }[verdict]
    if ratio := result["ratio"]:
        change = interval_text(ratio, "{:+.2%}", offset=-1)
        evidence = (
            f"Against a, b's {METRICS[result['metric']]} is {change} over {counted(len(rows), 'seed')}."
        )
        evidence += _against_holding_still(result)
    elif result["difference"]:
        evidence = _simulated_evidence(result)
        if result["seeds_needed"] is None and verdict == "inconclusive":
            return f"{opening} {evidence} Neither arm scores, so there is nothing to compare."
    else:
        counts = [sum(row[arm] is None for row in rows) for arm in "ab"]
        evidence = f"Of {counted(len(rows), 'seed')}, a diverged with {counts[0]} and b with {counts[1]}."
    if verdict != "inconclusive":
        return f"{opening} {evidence}"
    if result["seeds_needed"] is None:
        return f"{opening} {evidence} Lower the learning rate until at least one arm is stable."
    too_few = " Fewer than three seeds never give a verdict." if len(rows) < 3 else ""
    return f"{opening} {evidence}{too_few} About {result['seeds_needed']:,} seeds are needed in all."


def verdict_of(result: Result) -> tuple[str, str]:
    """Return the conclusion and its mood, for the site."""
    if result["regressions"]:
        return f"{conclusion(result)} Regression: {'; '.join(result['regressions'])}.", "bad"
    return conclusion(result), _seeds(result).mood


def _simulated_evidence(result: Result) -> str:
    metric, simulation = result["metric"], result["simulation"]
    own, change = _FORMS[metric]
    a, b = (own.format(np.mean(simulation[metric][arm])) for arm in "ab")
    gap = interval_text(result["difference"], change)
    if metric == "success_rate":  # a percent sign would read as a fraction of a's rate
        gap = re.sub(r"([+-][0-9.]+)%", r"\1 points", gap)
    shared = sum(len(rates) == 2 for rates in simulation.get("tasks", {}).values())
    of_tasks = f" in each of {counted(shared, 'task')}" if shared else ""
    return (
        f"In {simulation['env']}, a's {METRICS[metric]} is {a} and b's is {b}. b minus a is {gap} over "
        f"{counted(len(result['seeds']), 'seed')} of {counted(simulation['episodes'], 'episode')}{of_tasks}."
    )


def _against_holding_still(result: Result) -> str:
    """Return a sentence on which arms beat holding still. Both may be worse than doing nothing."""
    still, losers = _losers_to_holding_still(result)
    if still is None:
        return ""
    finding = {"": "both arms beat", "ab": "neither arm beats"}.get(losers, f"{losers} does not beat")
    return f" Holding still has an error of {still:.3g}, which {finding}."


def _losers_to_holding_still(result: Result) -> tuple[float | None, str]:
    """Return the error of holding still, if it was measured, and the arms whose mean error is no lower."""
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
            Text(section.note), Text(section.finding, STYLES[section.mood]), sep="\n", soft_wrap=True
        )
        console.print()
    generated = " The data is generated." if result["generated_data"] else ""
    found = "; ".join(result["regressions"]) or "none"
    verdict = f"Verdict: {result['verdict']}.{_against_holding_still(result)}"
    console.print(Text(f"{verdict} Regressions: {found}.{generated}", "bold"), soft_wrap=True)


def _seeds(result: Result) -> ReportSection:
    rows = [["seed", "a", "b", "b - a"]]
    for row in result["seeds"]:
        cells = [_cell(row, arm) for arm in "ab"]
        rows.append(
            [str(row["seed"]), *cells, "" if row["difference"] is None else f"{row['difference']:+.4g}"]
        )
    if result["difference"]:
        rows.append(["mean", "", "", interval_text(result["difference"], "{:+.3g}")])
    still, losers = _losers_to_holding_still(result)
    if still is not None:
        rows.append(["hold still", f"{still:.5g}", f"{still:.5g}", ""])
    note = "Held-out loss is not task success: only rollouts on the robot measure that."
    if basis := result["action_error"]:
        places = "; ".join(
            f"the first {each['frames']} frames of each chunk in "
            f"{counted(len(each['episodes']), 'held-out episode')} of {each['dataset']}"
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
            cells = [_cell({**row, arm: x}, arm, own) for row, x in zip(seeds, entry[arm], strict=True)]
            mean = "" if None in entry[arm] else own.format(np.mean(entry[arm]))
            columns.append([f"{METRICS[metric]} of {arm}", *cells, mean, "", ""])
        pairs = zip(entry["a"], entry["b"], strict=True)
        changes = ["" if None in (a, b) else change.format(b - a) for a, b in pairs]
        ends = [(entry["difference"] or {}).get(key) for key in ("mean", "low", "high")]
        columns.append(["b - a", *changes, *("" if end is None else change.format(end) for end in ends)])
    note = (
        f"Each seed's two models play the same {counted(simulation['episodes'], 'start')}, and no two "
        "seeds share any. The interval counts training seeds, not episodes."
    )
    title = f"{METRICS[result['metric']].capitalize()} by seed"
    rows = [list(row) for row in zip(*columns, strict=True)]
    return ReportSection(title, rows, conclusion(result), MOODS[result["verdict"]], note)


def _tasks(tasks: Mapping[str, Mapping[str, float]]) -> ReportSection:
    rows = [
        [task, *(f"{rates[arm]:.1%}" if arm in rates else "not trained on" for arm in "ab")]
        for task, rates in sorted(tasks.items(), key=lambda item: len(item[1]) == 1)
    ]
    findings = []
    for arm in "ab":
        if own := [rates[arm] for rates in tasks.values() if [*rates] == [arm]]:
            findings.append(
                f"In the {counted(len(own), 'task')} that only {arm} was trained on, its success rate is "
                f"{np.mean(own):.1%}. The verdict leaves them out."
            )
    finding = " ".join(findings) or "Both arms played every task."
    note = "Each rate is over the episodes of all seeds."
    return ReportSection("Success rate by task", [["task", "a", "b"], *rows], finding, note=note)


def _cell(row: Result, arm: str, form: str = "{:.5g}") -> str:
    if row[arm] is not None:
        return form.format(row[arm])
    step = row[f"{arm}_diverged_at_step"]
    return "actions not finite" if step is None else f"diverged at step {step}"


def _rollouts(entry: Result) -> ReportSection:
    rows = [["arm", "successes", "rate"]]
    for arm in "ab":
        own = entry[arm]
        rate = interval_text({**own, "mean": own["rate"]}, "{:.0%}")
        rows.append([arm, f"{own['successes']} of {own['rollouts']}", rate])
    opening = {
        "better": "b succeeds more often than a",
        "worse": "b succeeds less often than a",
        "inconclusive": "These rollouts do not tell the arms apart",
    }[entry["verdict"]]
    finding = f"{opening}: b's rate minus a's is {interval_text(entry['difference'], '{:+.0%}')}."
    note = f"Wilson's and Newcombe's intervals. Fisher's exact test gives p = {entry['p_value']:.2g}."
    return ReportSection("Success on the robot", rows, finding, MOODS[entry["verdict"]], note)


def _step_time(entry: Result) -> ReportSection:
    rows = [["arm", "median step"], *([arm, f"{ms:.1f} ms"] for arm, ms in entry["step_ms"].items())]
    finding = f"b's step takes {interval_text(entry['ratio'], '{:.2f}')} times as long as a's."
    order = "taking turns" if entry["alternated"] else "one after the other, as both do not fit the device"
    note = (
        f"Whole steps with the loader, after warm-up and compiling, on {counted(entry['threads'], 'thread')}."
        f" Timed in {len(entry['rounds_ms']['a'])} rounds apart from the trainings, with the arms {order}."
    )
    return ReportSection("Step time", rows, finding, note=note)


def _numerics(entry: Result) -> ReportSection:
    limits, rows = entry["limits"], [["quantity", "value", "limit"]]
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
        mark = "differs" if test["differs"] else ""
        rows.append([test["statistic"], test["kind"], *distances, *p_values, mark])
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


def interval_text(interval: Result, form: str, offset: float = 0) -> str:
    """Return an interval's mean and its ends, each in the format `form`."""

    def shown(key: str) -> str:
        value = interval[key] + offset
        return form.format(value) if abs(value) < 1e4 else f"{value:+.1e}{' times' if offset else ''}"

    if interval["low"] is None:
        return shown("mean")
    return f"{shown('mean')} (95% interval {shown('low')} to {shown('high')})"
