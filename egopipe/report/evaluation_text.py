"""`eval.json` in words, for the terminal and the page."""

from collections.abc import Mapping
from typing import Any

from rich.console import Console
from rich.text import Text

from egopipe.report.tables import Rows, print_rows

ACTORS = {"policy": "policy", "hold_still": "hold still", "mean_action": "mean action"}
CAVEAT = (
    "Action error is not task success: a policy may reach the goal by another path, or drift off this one."
)


def conclusion(dataset: str, entry: Mapping[str, Any]) -> str:
    policy, still, mean = (entry["errors"][actor]["mean"] for actor in ACTORS)
    finding = {
        (True, True): "beats both baselines",
        (True, False): "beats holding still, but does not beat the mean action",
        (False, True): "does not beat holding still",
        (False, False): "does not beat holding still, nor the mean action",
    }[entry["beats_hold_still"], entry["beats_mean_action"]]
    return (
        f"On {dataset} the policy {finding}: its mean error is {policy:.3g}, against {still:.3g} for holding "
        f"still and {mean:.3g} for the mean action."
    )


def coverage(entry: Mapping[str, Any]) -> str:
    policy, still = (entry["errors"][actor]["per_episode"] for actor in ("policy", "hold_still"))
    wins = sum(ours < theirs for ours, theirs in zip(policy, still, strict=True))
    return (
        f"Mean absolute error in the units of the recordings, over {entry['chunks']:,} chunks from "
        f"{len(policy)} held-out episode(s). The policy beats holding still in {wins} of them."
    )


def joint_rows(entry: Mapping[str, Any]) -> Rows:
    errors = [entry["errors"][actor] for actor in ACTORS]
    figures = [*zip(*(each["per_joint"] for each in errors), strict=True), [each["mean"] for each in errors]]
    rows = [["joint", *ACTORS.values(), "beats holding still"]]
    for name, (policy, still, mean) in zip([*entry["joints"], "all"], figures, strict=True):
        beats = "yes" if policy < still else "no"
        rows.append([name, *(f"{error:.3g}" for error in (policy, still, mean)), beats])
    return rows


def print_evaluation(result: Mapping[str, Any]) -> None:
    console = Console()
    for name, entry in result["datasets"].items():
        print_rows(console, f"{result['run']} on {name}", joint_rows(entry))
        console.print(Text(coverage(entry)), soft_wrap=True)
        passes = entry["beats_hold_still"] and entry["beats_mean_action"]
        console.print(Text(conclusion(name, entry), "bold green" if passes else "bold red"), soft_wrap=True)
    console.print(Text(CAVEAT + " The data is generated." * result["generated_data"]), soft_wrap=True)
