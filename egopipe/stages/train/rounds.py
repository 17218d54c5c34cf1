"""What a training needs of its rounds. Planning does not import NumPy.

A round is the same run with `improve.rounds` set to N, in the folder RUN/round-N. The run itself trains
nothing: it keeps the best of its start and its rounds' models, as the attempts that each one made show.
"""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from egopipe.base import console
from egopipe.base.errors import InputError, suggest
from egopipe.base.files import copy, write_text
from egopipe.base.text import counted
from egopipe.config.improve import round_name, split_round
from egopipe.config.people import body_names
from egopipe.config.runs import RunConfig
from egopipe.layout import MANIFEST, METRICS, MODEL, REPORT
from egopipe.plan.dag import Dag
from egopipe.plan.steps import Build, Step
from egopipe.stages.train.leaks import start_of

if TYPE_CHECKING:
    from egopipe.data.store import Store

# Raise it with any change to how attempts are weighted, in training/credit.py or training/value.py.
CREDIT_VERSION = 1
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
    if improve.rounds > (most := _rounds(dag, split_round(run)[0])):
        raise InputError(
            f"{run} is not trained, as the run has {counted(most, 'round')}. Raise its improve.rounds."
        )
    return [dag.step("attempts", round_name(run, number)) for number in range(1, improve.rounds + 1)]


def rounds_of(dag: Dag, run: str) -> list[str]:
    """Return the names of a run's rounds. A round has none, nor has a run without `improve`."""
    if run not in dag.config.runs:
        return []
    return [round_name(run, number) for number in range(1, _rounds(dag, run) + 1)]


def judging_attempts(dag: Dag, run: str) -> list[Step]:
    """Return the attempts that the start made, and then those of each round's model."""
    return [*attempts_of(dag, run), dag.step("attempts", round_name(run, _rounds(dag, run) + 1))]


def _rounds(dag: Dag, run: str) -> int:
    improve = dag.config.runs[run].improve
    return improve.rounds if improve else 0


def attempted_dataset(dag: Dag, run: RunConfig) -> str:
    """Return the dataset whose robot makes a run's attempts."""
    assert run.improve
    robots = body_names(run, dag.config.datasets)
    name = run.improve.robot or robots[0]
    if name not in robots or (run.improve.robot is None and len(robots) > 1):
        raise InputError(
            "improve.robot should name the run's dataset that the policy acts as. "
            f"{suggest(run.improve.robot or '', robots)}"
        )
    return name


def with_attempts(dag: Dag, run: str, dataset: str, store: "Store") -> "Store":
    """Return a dataset's store together with the attempts of the run's rounds."""
    from egopipe.data.store import open_store

    steps = attempts_of(dag, run)
    if not steps or dataset != attempted_dataset(dag, dag.run(run)):
        return store
    return store.joined_by(open_store(step.output(STORE) / MANIFEST) for step in steps)


def best_round(attempts: Sequence[Mapping[str, Any]]) -> int:
    """Return the round whose model succeeded most often unaided, or the latest of those. The start is 0."""
    return max(range(len(attempts)), key=lambda number: (attempts[number]["success_rate"], number))


def model_after(number: int) -> str:
    return f"the model after round {number}" if number else "the starting model"


def keep_the_best(dag: Dag, run: str, build: Build) -> dict[str, Any]:
    """Copy the best model among a run's start and its rounds, and return the receipt's facts."""
    from egopipe.report.page import moved_page, write_page
    from egopipe.training.metrics import MetricsFile

    attempts = [step.result() for step in judging_attempts(dag, run)]
    number, last = best_round(attempts), len(attempts) - 1
    kept = (
        f"It is {model_after(number)}, which succeeded in {attempts[number]['success_rate']:.0%} of its "
        "attempts."
    )
    if number < last:
        console.warn(
            f"The last round of {run} succeeded in only {attempts[last]['success_rate']:.0%} of its "
            f"attempts, so the run keeps {model_after(number)}. More improve.episodes make a round surer."
        )
    if number:
        training = dag.step("train", round_name(run, number))
        assert training.receipt
        for name in (MODEL, METRICS):
            copy(training.output(name), build.work / name)
        write_text(build.work / REPORT, moved_page(training.output(REPORT), build.work / REPORT))
        return {**training.receipt.facts, "summary": f"{training.receipt.facts['summary']} {kept}"}
    copy(dag.input_path(start_of(dag, str(dag.config.runs[run].init_from))), build.work / MODEL)
    MetricsFile(build.work / METRICS, None)
    summary = f"No round did as well as the start. {kept}"
    generated = attempts[0]["generated_data"]
    write_page(build.work / REPORT, "stages/train/kept.html", title=run, generated=generated, summary=summary)
    return {"summary": summary}
