"""The bridge to Snakemake: it gives the rules their config, and makes Snakemake follow the DAG.

Snakemake's own triggers miss a changed setting once `.snakemake/` is gone, and fire on a mere `touch`. So
each rule has a marker file among its inputs, which is made new if the step is stale and old if not.
"""

import os
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from egopipe.base import console
from egopipe.base.addresses import is_remote
from egopipe.base.buckets import OFFLINE_VARIABLE
from egopipe.base.errors import InputError, explained, suggest
from egopipe.base.files import partial_name
from egopipe.base.gpus import CLAIM_VARIABLE
from egopipe.base.hashes import fingerprint
from egopipe.base.processes import EGOPIPE
from egopipe.config.improve import split_round
from egopipe.config.layers import Layer, enclosing_project, file_layer
from egopipe.config.loading import LoadedConfig, load_config, snakefile_layers
from egopipe.config.schema import Config
from egopipe.config.yaml_text import typed_scalars
from egopipe.layout import Layout, listed_sources, packaged_project
from egopipe.plan.dag import Dag
from egopipe.plan.legacy import unshare
from egopipe.plan.steps import FORCE_VARIABLE, Step
from egopipe.snakemake_internals import Invocation, before_outputs_are_deleted
from egopipe.stages.table import STAGES, open_dag

_LONG_AGO = 86_400
# A cluster job starts Snakemake again on its node. These tell it what held when it was submitted.
_SUBMITTED_CONFIG, _SUBMITTED_FORCED = "EGOPIPE_SUBMITTED_CONFIG", "EGOPIPE_SUBMITTED_FORCED"


class Pipeline:
    """The object that rules know as `pipeline`. A user's own rules may use its `path` and `config`."""

    def __init__(self, workflow: Any) -> None:
        """`workflow` is the object of that name in a Snakefile."""
        self.snakemake = Invocation(workflow)
        self._stale: dict[Step, bool] = {}
        self._markers: dict[Step, str] = {}
        os.environ["EGOPIPE_PLAIN_PROGRESS"] = "1"
        if self.snakemake.in_cluster_job:
            # The local rules did the downloads, and without a network each check for updates would hang.
            os.environ.setdefault("HF_HUB_OFFLINE", "1")
            os.environ.setdefault(OFFLINE_VARIABLE, "1")
        else:
            os.environ[_SUBMITTED_FORCED] = ""
        with plain_errors():
            self._load()
        self.layout: Layout = self._dag.layout
        self.root = _without_braces(self.layout.root)
        self._checked_edits = self.snakemake.in_cluster_job

    @property
    def dag(self) -> Dag:
        if self.snakemake.snakefile_files != self._files_read:  # a `configfile:` line below the `include:`
            with plain_errors():
                self._load()
                if self._dag.layout != self.layout:
                    raise InputError(
                        f"{self._files_read[-1]} sets `results`, so its `configfile:` line must "
                        "stand above the `include:` line of the Snakefile."
                    )
        return self._dag

    def guard_outputs(self) -> None:
        """Before Snakemake deletes a job's outputs, copy aside any that arrived after planning."""
        stage_of_rule = {stage.rule: name for name, stage in STAGES.items()}

        def set_aside(rule: str, outputs: list[Path]) -> None:
            if rule in stage_of_rule:
                self.dag.artifact(stage_of_rule[rule], outputs[0].parent).set_aside_unkept()

        before_outputs_are_deleted(set_aside)

    @property
    def config(self) -> Config:
        return self.dag.config

    @property
    def loaded(self) -> LoadedConfig:
        return self.dag.loaded

    def path(self, pattern: str) -> str:
        """Return a path or pattern under the results folder."""
        return f"{self.root}/{pattern}"

    def command(self, stage: str | None, name: str, gpus: int = 0) -> list[str]:
        """Return the words that start egopipe in Snakemake's own environment, even if it is not on the PATH.

        `exec` replaces the shell, which would die at a SIGTERM and end the job before training had saved.
        """
        variables = [f"{CLAIM_VARIABLE}={gpus}"] if gpus else []
        if f"{stage} {name}" in os.environ[_SUBMITTED_FORCED].split(","):
            variables.append(f"{FORCE_VARIABLE}={stage} {name}")
        return ["exec", "env", *variables, *EGOPIPE] if variables else ["exec", *EGOPIPE]

    def config_option(self) -> str:
        return f"--config={self.loaded.snapshot()}"

    def step(self, stage: str, name: str) -> Step:
        with plain_errors():
            if not self._checked_edits:  # steps are first asked for once the whole Snakefile has run
                self._checked_edits = True
                _warn_of_edits(self.snakemake)
            return self.dag.step(stage, name)

    def is_stale(self, step: Step) -> bool:
        """Return whether a step must run. The answer is cached, so that all jobs of one call agree."""
        if step not in self._stale:
            with plain_errors(), self.dag:
                self._stale[step] = (
                    any(map(self._is_forced, [step, *step.upstream()])) or not step.is_current()
                )
        return self._stale[step]

    def needs(self, step: Step) -> dict[str, bool]:
        """Map the main output of each upstream step to whether this step must wait for it."""
        return {
            self._as_input(need.artifact.paths[0]): self.is_stale(step) and self.is_stale(need)
            for need in map(self._with_a_rule, step.upstream())
        }

    def marker(self, step: Step) -> str:
        """Return the path of a step's marker, which is newer than its outputs only if it is stale."""
        if step not in self._markers:
            with plain_errors(), self.dag:
                if not self.snakemake.is_dry_run:
                    self._protect_outputs(step)
                self._markers[step] = self._as_input(self._set_marker(step))
        return self._markers[step]

    def dataset_download(self, dataset: str) -> list[str]:
        sources = listed_sources(self.config.dataset(dataset).source)
        return [self._flag(f"data/{dataset}/fetched")] if any(map(is_remote, sources)) else []

    def conversion_flags(self, dataset: str) -> list[str]:
        jobs = self.config.dataset(dataset).conversion_jobs
        if jobs > 1:
            return [self._flag(f"data/{dataset}/part-{part}") for part in range(jobs)]
        return self.dataset_download(dataset)

    def model_download(self, run: str) -> list[str]:
        if self.config.run(run).model.pretrained_parts().hub_names():
            return [self._flag(f"{run}/fetched")]
        return []

    def _load(self) -> None:
        """Load the config from `configfile:` lines, `--configfile` and `--config`. Later ones win."""
        snakemake = self.snakemake
        self._files_read = snakemake.snakefile_files
        if snakemake.in_cluster_job:  # use the config as it was submitted, whatever was edited since
            loaded = load_config([Path(os.environ[_SUBMITTED_CONFIG])])
        else:
            for file in self._files_read:
                _warn_of_other_keys(file)
            layers = [*snakefile_layers(self._files_read), *map(file_layer, snakemake.command_line_files)]
            values = Layer("--config", typed_scalars(snakemake.command_line_values))
            loaded = load_config(layers, overrides=[values])
            _refuse_a_subfolder(layers)
            os.environ[_SUBMITTED_CONFIG] = str(loaded.snapshot())
        self._dag = open_dag(loaded)
        snakemake.config["user"] = loaded.config.user

    def _with_a_rule(self, step: Step) -> Step:
        """Return the step whose rule builds this one. That is itself, or for a trial's training the trial."""
        is_part = step.artifact.stage == "train" and split_round(step.name)[0] not in self.config.runs
        if not is_part:
            return step
        heading, name, *_ = step.name.split("/")
        return self.dag.step(self.dag.trials(heading, name).TRIAL, step.name)

    def _is_forced(self, step: Step) -> bool:
        """Return whether `--forceall`, `--forcerun` or `--force` names the step's rule or outputs."""
        named = self.snakemake.forced_names
        files = {Path(name).parent.resolve() / Path(name).name for name in named}
        return (
            self.snakemake.forces_all
            or STAGES[step.artifact.stage].rule in named
            or any(step.artifact.folder.resolve() / name in files for name in step.artifact.outputs)
        )

    def _protect_outputs(self, step: Step) -> None:
        """Keep a copy of a step's outputs. Snakemake deletes them before any job, even a needless one."""
        unshare(step.artifact)
        if step.is_current() and (receipt := step.artifact.published()):
            step.artifact.secure(receipt)
            step.when_current()
        else:
            step.artifact.set_aside_unkept()

    def _set_marker(self, step: Step) -> Path:
        # Alone in its folder, since Snakemake lists a folder once and misses the files that come later.
        marker = self.layout.cache / "steps" / step.label.replace(" ", "-") / "marker"
        marker.parent.mkdir(parents=True, exist_ok=True)
        if not self.is_stale(step):
            marker.touch()
            os.utime(marker, (_LONG_AGO, _LONG_AGO))
            return marker
        if is_forced := self._is_forced(step):
            os.environ[_SUBMITTED_FORCED] += f"{step.label},"
        reasons = step.reasons() or ["it is forced" if is_forced else "it follows a forced step"]
        console.notice(f"{step.label}: {'; '.join(reasons)}")
        # The content must be new too, as Snakemake ignores a newer file whose checksum it knows.
        marker.write_text(uuid.uuid4().hex)
        for output in step.artifact.paths:
            if output.exists() and output.stat().st_mtime >= marker.stat().st_mtime:
                os.utime(output, (time.time(), marker.stat().st_mtime - 2))
        return marker

    def _as_input(self, path: Path) -> str:
        return self.path(path.relative_to(self.layout.root).as_posix())

    def _flag(self, name: str) -> str:
        return self._as_input(self.layout.cache / "flags" / name)


def _warn_of_other_keys(file: Path) -> None:
    for key in file_layer(file).values.keys() - Config.model_fields.keys():
        console.warn(
            f"egopipe does not read {key!r} in {file}. If it is for your own rules, move it under `user`. "
            f"{suggest(key, Config.model_fields)}"
        )


def _warn_of_edits(snakemake: Invocation) -> None:
    """Warn if a Snakefile's Python changed `config`. A command that is run by hand could not see that."""
    if not snakemake.config.keys() - {"user"}:
        return
    given = snakemake.config_as_given()
    for key in Config.model_fields.keys() - {"user"}:
        if snakemake.config.get(key) != given.get(key):
            console.warn(
                f"The Snakefile changes config[{key!r}], and egopipe does not read that change. Put it into "
                "a file, and name that on a `configfile:` line."
            )


def _refuse_a_subfolder(layers: list[Layer]) -> None:
    """Raise in a project's subfolder. Snakemake would find no config there, and train on the sample."""
    if (project := enclosing_project(layers)) and project != packaged_project():
        raise InputError(
            f"{Path.cwd()} lies inside the project {project}. Run Snakemake there, or give it --directory."
        )


def _without_braces(root: Path) -> str:
    """Return the results folder, or a link to it if it has braces, which Snakemake reads as wildcards."""
    if not {"{", "}"} & set(str(root)):
        return root.as_posix()
    root.mkdir(parents=True, exist_ok=True)
    link = Path(".snakemake", f"results-{fingerprint(str(root))[:8]}")
    link.parent.mkdir(exist_ok=True)
    (scratch := partial_name(link)).symlink_to(root if root.is_absolute() else ".." / root)
    scratch.replace(link)
    return link.as_posix()


@contextmanager
def plain_errors() -> Iterator[None]:
    """Print an error's message and exit with its status, where Snakemake would show a traceback.

    Exiting at once is safe, as Snakemake holds no lock while it plans.
    """
    try:
        yield
    except Exception as error:
        if os.environ.get("EGOPIPE_DEBUG") == "1":
            raise
        console.notice(f"Error: {explained(error)}")
        os._exit(explained(error).exit_status)
