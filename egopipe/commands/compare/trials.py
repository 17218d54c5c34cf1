"""Judge models by their successes on a real robot, as the client's `trials.csv` lists them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from egopipe.base.errors import InputError
from egopipe.base.hashes import FileDigests
from egopipe.base.text import counted
from egopipe.commands.compare.evidence import Candidate, Evidence, Measured
from egopipe.policy.model_file import model_id
from egopipe.stages.compare.abtest.rollouts import RealTrial, compare_rollouts, rate_of, read_trials


def by_trials(candidates: Sequence[Candidate], paths: Sequence[Path]) -> Evidence:
    """Plan the comparison. A path is a CSV file, or a folder that the client recorded to."""
    files = list(
        {
            file.resolve(): file
            for path in paths
            for file in [path / "trials.csv" if path.is_dir() else path]
        }.values()
    )
    _measure(candidates, files)  # a mistake in a file is reported before anything is written

    def inputs(digests: FileDigests) -> dict[str, str]:
        return {f"the trials {number}": digests.of_file(file) for number, file in enumerate(files)}

    return Evidence("trials", {}, inputs, lambda: _measure(candidates, files))


def _measure(candidates: Sequence[Candidate], files: Sequence[Path]) -> Measured:
    trials: dict[str | None, list[RealTrial]] = defaultdict(list)
    for file in files:
        for label, trial in _labelled(candidates, file):
            trials[label].append(trial)
    for each in candidates:
        if not trials[each.label]:
            raise InputError(
                f"{', '.join(map(str, files))} holds no trial of {each.file}. Record some while it is "
                f"served, or add rows with {model_id(each.content)} in the column `model`. A file without "
                f"that column needs {each.label} in `arm`."
            )
    outcomes = [[trial.succeeded for trial in trials[each.label]] for each in candidates]
    models = [
        {"value": rate["rate"], "low": rate["low"], "high": rate["high"], "count": rate["rollouts"]}
        for rate in map(rate_of, outcomes)
    ]

    def compare(a: int, b: int, confidence: float) -> dict[str, Any]:
        found = compare_rollouts({"a": outcomes[a], "b": outcomes[b]}, confidence)
        return {key: found[key] for key in ("verdict", "difference", "p_value")}

    warnings = []
    if helped := sum(trial.was_helped for each in candidates for trial in trials[each.label]):
        warnings.append(f"{counted(helped, 'trial')} had a takeover, which counts as a failure.")
    if trials[None]:
        warnings.append(f"This leaves out {counted(len(trials[None]), 'trial')} of other models.")
    return Measured(
        "success_rate",
        f"on the robot, over {sum(map(len, outcomes)):,} trials in all",
        models,
        compare,
        "The intervals are Wilson's and Newcombe's, and Fisher's exact test must agree with a verdict.",
        {"files": list(map(str, files))},
        warnings,
    )


def _labelled(candidates: Sequence[Candidate], file: Path) -> Iterator[tuple[str | None, RealTrial]]:
    """Yield each trial with the label of its model, or with None if that model is not compared."""
    trials, labels = read_trials(file), [each.label for each in candidates]
    label_of = {model_id(each.content): each.label for each in reversed(candidates)}
    for trial in trials:
        # A row that was added by hand has only an arm, which means what it does in the client's rows.
        models = (
            {trial.model} if trial.model else {each.model for each in trials if each.arm == trial.arm} - {""}
        )
        if len(models) == 1:
            yield label_of.get(models.pop()), trial
        elif not models and trial.arm in labels:
            yield trial.arm, trial
        else:
            remedy = (
                "Fill in its `model`"
                if models
                else f"Write one of {', '.join(labels)}, in the order of the files"
            )
            raise InputError(
                f"Line {trial.line} of {file} has the arm {trial.arm!r}, which names no one model. {remedy}."
            )
