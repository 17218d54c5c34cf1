"""The models that are compared, and what each kind of evidence must provide."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from string import ascii_lowercase
from typing import Any

from egopipe.base.errors import InputError
from egopipe.base.hashes import FileDigests
from egopipe.plan.steps import Step
from egopipe.policy.model_file import ModelFile, read_model_file

MARGIN = 0.05  # of a success rate, or as a fraction of a score or an error, as is the default of an A/B test


@dataclass(frozen=True)
class Candidate:
    """One of the model files. Its label is a letter, as for the arms of an A/B test."""

    label: str
    file: Path
    sha256: str
    content: ModelFile


def read_candidates(files: Sequence[Path], digests: FileDigests) -> list[Candidate]:
    if not 2 <= len(files) <= len(ascii_lowercase):
        raise InputError(f"Name 2 to {len(ascii_lowercase)} model files, with the baseline first.")
    contents = [read_model_file(file) for file in files]  # their weights stay on the disk
    return [
        Candidate(label, file, digests.of_file(file), content)
        for label, file, content in zip(ascii_lowercase, files, contents, strict=False)
    ]


@dataclass(frozen=True)
class Measured:
    """What the evidence shows of each model, and how to compare two of them."""

    metric: str  # one of an A/B test's metrics
    place: str  # completes "a's success rate is 50% ...", as in "in pusht, over the same 100 episodes"
    models: Sequence[Mapping[str, Any]]  # each has `value`, `low`, `high` and `count`
    # Takes two positions and a confidence. Returns the `verdict` on the second, and its `difference`.
    compare: Callable[[int, int, float], Mapping[str, Any]]
    method: str
    details: Mapping[str, Any] = field(default_factory=dict)
    warnings: Sequence[str] = ()


@dataclass(frozen=True)
class Evidence:
    """A way to judge the models. `settings` and `inputs` are all that its result depends on."""

    kind: str
    settings: Mapping[str, Any]
    inputs: Callable[[FileDigests], Mapping[str, str]]
    measure: Callable[[], Measured]
    needs: Sequence[Step] = ()
