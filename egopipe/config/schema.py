"""The top level of the config, and the entries under `abtests` and `sweeps`."""

import math
import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue, model_validator

from egopipe.base.addresses import refuse_remote_results
from egopipe.base.errors import InputError, suggest
from egopipe.config import own_models
from egopipe.config.base import Count, Integer, Names, Positive, Section
from egopipe.config.datasets import DatasetConfig
from egopipe.config.improve import round_name, split_round
from egopipe.config.runs import RunConfig
from egopipe.layout import MODEL, RESERVED_RUN_NAMES

Overrides = Annotated[dict[str, JsonValue], BeforeValidator(lambda given: {} if given is None else given)]


class AbTestConfig(Section):
    run: str
    """The run that both arms override."""
    a: Overrides = Field(default_factory=dict)
    """The baseline: dotted keys of the run with their values, such as `{augment.batched: false}`."""
    b: Overrides = Field(default_factory=dict)
    """The change to compare with `a`, written in the same way."""
    both: Overrides = Field(default_factory=dict)
    """Overrides for both arms, such as fewer `train.steps`. An arm's own overrides win."""
    seeds: Annotated[Count, Field(le=1000)] = 5
    """Pairs of runs to train. Their seeds count up from the run's `train.seed`."""
    metric: Literal["success_rate", "score"] | None = None
    """The metric of the run's simulated `rollout` to compare. Null compares the held-out loss."""
    margin: Annotated[Positive, Field(lt=1)] = 0.05
    """The arms are equivalent if b's loss or score is shown to lie within this fraction of a's, or if
    their success rates differ by less than this."""
    max_step_ratio: Positive | None = None
    """`--check` fails if b's step is shown to take more than this many times a's; null sets no limit."""
    rollouts: str | None = None
    """A CSV file of trials on the real robot, with the columns `arm` (a or b) and `success` (1 or 0)."""


def _dotted(given: Any, prefix: str = "") -> Any:
    """Flatten `{train: {lr: [...]}}` to `{train.lr: [...]}`, and wrap a single value in a list."""
    if not isinstance(given, dict):
        return given
    grid: dict[str, Any] = {}
    for key, value in given.items():
        if isinstance(value, dict):
            grid |= _dotted(value, f"{prefix}{key}.")
        else:
            grid[f"{prefix}{key}"] = value if isinstance(value, list) else [value]
    return grid


MOST_SWEPT = 2000


class SweepConfig(Section):
    run: str
    """The run that every point overrides."""
    grid: Annotated[dict[str, list[JsonValue]], BeforeValidator(_dotted), Field(min_length=1)]
    """Dotted keys of the run, each with a list of values, such as `{train.lr: [1e-3, 3e-3]}`. Every
    combination is a point."""
    shared: Overrides = Field(default_factory=dict)
    """Overrides for every point, such as fewer `train.steps`."""
    seeds: Count | tuple[Annotated[Integer, Field(ge=0)], ...] = 1
    """How many seeds train each point, counted up from the run's `train.seed`; or a list of them."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        seeds = self.seeds if isinstance(self.seeds, int) else len(self.seeds)
        if (count := seeds * math.prod(map(len, self.grid.values()))) > MOST_SWEPT:
            raise ValueError(f"it has {count:,} trainings, and the limit is {MOST_SWEPT:,}. Split it")
        for key, values in {**self.grid, "seeds": [0] if isinstance(self.seeds, int) else self.seeds}.items():
            if not values or any(value in values[:place] for place, value in enumerate(values)):
                raise ValueError(f"{key} should list one value or more, and none twice")
        if "train.seed" in self.grid:
            raise ValueError(
                "the grid has train.seed. List those under `seeds`, so that they count as repeats"
            )
        return self


# Names become folders, Snakemake wildcards and parts of dotted keys.
_NAME = re.compile(r"\w[\w-]{0,99}")


def check_name(kind: str, name: str) -> None:
    """Raise if `name` cannot serve as a folder, a Snakemake wildcard and part of a dotted key."""
    if not _NAME.fullmatch(name):
        raise InputError(f"{name!r} cannot name a {kind}. Use letters, digits, '_' and '-'.")


def _local(results: str) -> str:
    refuse_remote_results("results", results)
    return results


def _imported(files: tuple[str, ...]) -> tuple[str, ...]:
    """Import the user's models. Keys are validated in order, so the runs can name them."""
    own_models.load(files)
    if files:
        own_models.remember(files)
    return files


class Config(Section):
    results: Annotated[str, AfterValidator(_local)] = "results"
    """The folder for all outputs. `--results` sets it too."""
    models: Annotated[Names, AfterValidator(_imported), Field(validate_default=True)] = ()
    """Python files with [models of your own](python-api.md#a-model-of-your-own), which `model.name` can then
    name. Every command that reads the config runs them."""
    datasets: dict[str, DatasetConfig] = Field(default_factory=dict)
    runs: dict[str, RunConfig] = Field(default_factory=dict)
    abtests: dict[str, AbTestConfig] = Field(default_factory=dict)
    sweeps: dict[str, SweepConfig] = Field(default_factory=dict)
    user: dict[str, JsonValue] = Field(default_factory=dict)
    """Anything for your own Snakemake rules, which find it in `config["user"]`. It makes nothing stale."""

    @model_validator(mode="before")
    @classmethod
    def _empty_headings(cls, given: Any) -> Any:
        return {
            key: value for key, value in given.items() if value is not None or key not in cls.model_fields
        }

    @model_validator(mode="after")
    def _usable_names(self) -> Self:
        for name in self.datasets:
            check_name("dataset", name)
        for name in self.abtests:
            check_name("test", name)
        for name in self.sweeps:
            check_name("sweep", name)
        for name in self.runs:
            check_name("run", name)
            if name in RESERVED_RUN_NAMES:
                raise ValueError(f"a run cannot be called {name!r}, which is a folder of egopipe's own")
        return self

    def dataset(self, name: str) -> DatasetConfig:
        """Return a dataset's settings, or raise an error that suggests similar names."""
        if name not in self.datasets:
            raise InputError(
                f"There is no dataset {name!r}. {suggest(name, self.datasets)} "
                "To add one, list it under `datasets` in the config, or run `egopipe convert` with --source."
            )
        return self.datasets[name]

    def run_entry(self, name: str) -> RunConfig:
        """Return the settings of a run, or of one of its rounds, without checking that its datasets exist.

        Each round but the first starts from the model of the round before. The run has the settings of its
        last round. The round after that has only attempts, which judge the last model.
        """
        run, number = split_round(name)
        if run not in self.runs:
            raise InputError(f"The config has no run {run!r}. {suggest(run, self.runs)}")
        entry = self.runs[run]
        rounds = entry.improve.rounds if entry.improve else 0
        if number and (not rounds or number > rounds + 1):
            raise InputError(
                f"{run} has no round {number}. Raise runs.{run}.improve.rounds, or name another."
            )
        if not entry.improve:
            return entry
        number = number or rounds
        start = f"{self.results}/{round_name(run, number - 1)}/{MODEL}" if number > 1 else entry.init_from
        return entry.model_copy(
            update={"init_from": start, "improve": entry.improve.model_copy(update={"rounds": number})}
        )

    def run_names(self) -> list[str]:
        """Return the names of the runs, and of their rounds."""
        names = list(self.runs)
        for name, run in self.runs.items():
            if run.improve:
                names += [round_name(name, number) for number in range(1, run.improve.rounds + 1)]
        return names

    def run(self, name: str) -> RunConfig:
        """Return a run's settings, or raise if it or one of its datasets is missing."""
        # Checked only now, since `convert --source` may add a run's datasets one at a time.
        for dataset in self.run_entry(name).datasets:
            try:
                self.dataset(dataset)
            except InputError as error:
                raise InputError(f"runs.{name}.datasets: {error}") from None
        return self.run_entry(name)
