"""What makes `abtest --check` fail."""

from collections.abc import Iterator, Mapping
from typing import Any


def regressions(result: Mapping[str, Any]) -> Iterator[str]:
    """An inconclusive test is none, and nor is a difference in augmentation that the arms ask for."""
    diverged = {arm: sum(row[arm] is None for row in result["seeds"]) for arm in "ab"}
    if diverged["b"] > diverged["a"]:
        yield f"b diverged with {diverged['b']} of {len(result['seeds'])} seeds, and a with {diverged['a']}"
    elif result["verdict"] == "worse":
        yield "b is worse than a"
    if (numerics := result["numerics"]) and not numerics["agrees"]:
        yield "the arms should compute the same step, and do not"
    if (augmentation := result["augmentation"]) and augmentation["should_match"] and augmentation["differs"]:
        yield "the arms should augment alike, and do not"
    if (rollouts := result["rollouts"]) and rollouts["verdict"] == "worse":
        yield "b succeeds less often on the robot"
    limit, ratio = result["max_step_ratio"], result["step_time"]["ratio"]
    if limit is not None and ratio["low"] > limit:
        yield f"b's step takes {ratio['mean']:.2f} times as long as a's, and max_step_ratio is {limit:g}"
