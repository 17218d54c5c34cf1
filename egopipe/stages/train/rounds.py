"""What a training needs of its rounds. Planning does not import NumPy.

A round is the same run with fewer `improve.rounds`, in the folder RUN/round-N. The last is the run itself.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from egopipe.base import console
from egopipe.base.errors import InputError, suggest
from egopipe.base.files import copy, write_text
from egopipe.config.improve import round_name, split_round
from egopipe.config.runs import RunConfig
from egopipe.layout import MANIFEST, REPORT
from egopipe.plan.dag import Dag
from egopipe.plan.steps import Build, Step

if TYPE_CHECKING:
    from egopipe.data.store import Store

STORE = "attempts"  # the folder of their episodes, beside attempts.json in the history


def attempts_of(dag: Dag, run: str) -> list[Step]:
    """Return the steps that make the attempts which a run learns from, by round."""
    if (improve := dag.run(run).improve) is None:
        return []
    if split_round(run)[0] not in dag.config.runs:
        raise InputError(
            f"{run} has an `improve` section, and a trial trains only once. Set `improve: null` for it, or "
            "give each variant a run of its own and judge their models with `egopipe compare`."
        )
    return [dag.step("attempts", round_name(run, number)) for number in range(1, improve.rounds + 1)]


def attempted_dataset(run: RunConfig) -> str:
    """Return the dataset whose robot makes a run's attempts."""
    assert run.improve
    name = run.improve.robot or next(iter(run.shares))
    if name not in run.shares or (run.improve.robot is None and len(run.shares) > 1):
        raise InputError(
            "improve.robot should name the run's dataset that the policy acts as. "
            f"{suggest(run.improve.robot or '', run.shares)}"
        )
    return name


def with_attempts(dag: Dag, run: str, dataset: str, store: "Store") -> "Store":
    """Return a dataset's store together with the attempts of the run's rounds."""
    from egopipe.data.store import open_store

    steps = attempts_of(dag, run)
    if not steps or dataset != attempted_dataset(dag.run(run)):
        return store
    return store.joined_by(open_store(step.output(STORE) / MANIFEST) for step in steps)


def adopt(dag: Dag, run: str, build: Build, writes: bool) -> Mapping[str, Any] | None:
    """Take over this training from the folder in which another number of rounds left it.

    Return its receipt's facts, or None if it is not there.
    """
    from egopipe.report.page import moved_page

    if (improve := dag.run(run).improve) is None or build.forced:
        return None
    for name in {split_round(run)[0], round_name(run, improve.rounds)} - {run}:
        other = dag.artifact("train", dag.layout.run(name))
        if receipt := other.finished(build.recipe):
            kept = other.history(build.recipe)
            if writes:
                console.notice(f"train {run}: already computed, taken from {kept}.")
                for file in build.outputs:
                    copy(kept / file.name, file)
                write_text(build.work / REPORT, moved_page(kept / REPORT, build.work / REPORT))
            return receipt.facts
    return None
