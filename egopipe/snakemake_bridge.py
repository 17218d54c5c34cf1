"""The bridge to Snakemake: it gives the rules their config, and makes Snakemake follow the DAG.

Snakemake's own triggers miss a changed setting once `.snakemake/` is gone, and fire on a mere `touch`. So
each rule has a marker file among its inputs, which is made new if the step is stale and old if not.
"""

import os
import time
import uuid
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from egopipe.base import console
from egopipe.base.errors import InputError, explained, suggest
from egopipe.base.files import partial_name
from egopipe.base.gpus import CLAIM_VARIABLE
from egopipe.base.hashes import fingerprint
from egopipe.base.processes import EGOPIPE
from egopipe.config.layers import Layer, enclosing_project, file_layer
from egopipe.config.loading import LoadedConfig, load_config, snakefile_layers
from egopipe.config.schema import Config
from egopipe.config.yaml_text import typed_scalars
from egopipe.layout import Layout, listed_sources, packaged_project
from egopipe.plan.dag import Dag
from egopipe.plan.steps import FORCE_VARIABLE, Step
from egopipe.stages.table import STAGES, open_dag

_LONG_AGO = 86_400
# A cluster job starts Snakemake again on its node. These tell it what held when it was submitted.
_SUBMITTED_CONFIG, _SUBMITTED_FORCED = "EGOPIPE_SUBMITTED_CONFIG", "EGOPIPE_SUBMITTED_FORCED"


class Pipeline:
    """What the rules know as `pipeline`. A user's own rules have its `path` and `config` too."""

    def __init__(self, workflow: Any) -> None:
        """Takes Snakemake's `workflow` object."""
        self._workflow = workflow
        self._stale: dict[Step, bool] = {}
        self._markers: dict[Step, str] = {}
        os.environ["EGOPIPE_PLAIN_PROGRESS"] = "1"
        if workflow.remote_exec:
            # The local rules did the downloads, and without a network each check for updates would hang.
            os.environ.setdefault("HF_HUB_OFFLINE", "1")
        else:
            os.environ[_SUBMITTED_FORCED] = ""
        with plain_errors():
            self._load()
        self.layout: Layout = self._dag.layout
        self.root = _without_braces(self.layout.root)
        self._checked_edits = workflow.remote_exec

    @property
    def dag(self) -> Dag:
        if len(self._workflow.configfiles) != self._files_read:  # a `configfile:` line below the `include:`
            with plain_errors():
                self._load()
                if self._dag.layout != self.layout:
                    raise InputError(
                        f"{self._workflow.configfiles[-1]} sets `results`, so its `configfile:` line must "
                        "stand above the `include:` line of the Snakefile."
                    )
        return self._dag

    def guard(self, job_class: Any) -> None:
        """Have Snakemake's `Job` set aside what came after planning, before it deletes a job's outputs."""
        stages = {stage.rule: name for name, stage in STAGES.items()}

        def guarded(delete: Callable[..., Awaitable[None]]) -> Callable[..., Awaitable[None]]:
            async def set_aside_first(job: Any, *arguments: Any, **options: Any) -> None:
                if job.rule.name in stages:
                    self.dag.artifact(stages[job.rule.name], Path(job.output[0]).parent).set_aside_unkept()
                await delete(job, *arguments, **options)

            return set_aside_first

        job_class.remove_existing_output = guarded(job_class.remove_existing_output)
        job_class.cleanup = guarded(job_class.cleanup)

    @property
    def config(self) -> Config:
        return self.dag.config

    @property
    def loaded(self) -> LoadedConfig:
        return self.dag.loaded

    def path(self, pattern: str) -> str:
        """A pattern under the results folder."""
        return f"{self.root}/{pattern}"

    def command(self, stage: str | None, name: str, gpus: int = 0) -> list[str]:
        """egopipe in Snakemake's own environment, which need not be on the PATH.

        It replaces the shell, whose death at a SIGTERM would end the job before training had saved.
        """
        variables = [f"{CLAIM_VARIABLE}={gpus}"] if gpus else []
        if f"{stage} {name}" in os.environ[_SUBMITTED_FORCED].split(","):
            variables.append(f"{FORCE_VARIABLE}={stage} {name}")
        return ["exec", *(["env", *variables] if variables else []), *EGOPIPE]

    def config_option(self) -> str:
        return f"--config={self.loaded.snapshot()}"

    def step(self, stage: str, name: str) -> Step:
        with plain_errors():
            if not self._checked_edits:  # steps are first asked for once the whole Snakefile has run
                self._checked_edits = True
                _warn_of_edits(self._workflow)
            return self.dag.step(stage, name)

    def is_stale(self, step: Step) -> bool:
        """It is decided once for each call of Snakemake, so that all its jobs see the same answer."""
        if step not in self._stale:
            with plain_errors(), self.dag:
                self._stale[step] = (
                    any(map(self._is_forced, [step, *step.upstream()])) or not step.is_current()
                )
        return self._stale[step]

    def needs(self, step: Step) -> dict[str, bool]:
        """An output of each step upstream, with whether the step has to run after it."""
        return {
            self._as_input(need.artifact.paths[0]): self.is_stale(step) and self.is_stale(need)
            for need in map(self._with_a_rule, step.upstream())
        }

    def marker(self, step: Step) -> str:
        if step not in self._markers:
            with plain_errors(), self.dag:
                if not self._workflow.dryrun:
                    self._protect_outputs(step)
                self._markers[step] = self._as_input(self._set_marker(step))
        return self._markers[step]

    def dataset_download(self, dataset: str) -> list[str]:
        is_remote = any(
            each.startswith("hf://") for each in listed_sources(self.config.dataset(dataset).source)
        )
        return [self._flag(f"data/{dataset}/fetched")] if is_remote else []

    def conversion_flags(self, dataset: str) -> list[str]:
        jobs = self.config.dataset(dataset).conversion_jobs
        parts = [self._flag(f"data/{dataset}/part-{part}") for part in range(jobs) if jobs > 1]
        return parts or self.dataset_download(dataset)

    def model_download(self, run: str) -> list[str]:
        return (
            [self._flag(f"{run}/fetched")]
            if self.config.run(run).model.pretrained_parts().hub_names()
            else []
        )

    def _load(self) -> None:
        """Later ones win, as in Snakemake: `configfile:` lines, `--configfile`, and `--config`."""
        workflow, given = self._workflow, self._workflow.config_settings
        self._files_read = len(workflow.configfiles)
        if workflow.remote_exec:  # the config as it was when Snakemake started, whatever was edited since
            loaded = load_config([Path(os.environ[_SUBMITTED_CONFIG])])
        else:
            own_files = [Path(file) for file in workflow.configfiles[len(given.configfiles) :]]
            for file in own_files:
                _warn_of_other_keys(file)
            layers = snakefile_layers(own_files)
            layers += [file_layer(Path(file)) for file in given.configfiles]
            loaded = load_config(layers, overrides=[Layer("--config", typed_scalars(dict(given.config)))])
            _refuse_a_subfolder(layers)
            os.environ[_SUBMITTED_CONFIG] = str(loaded.snapshot())
        self._dag = open_dag(loaded)
        workflow.config["user"] = loaded.config.user

    def _with_a_rule(self, step: Step) -> Step:
        """The training of an A/B test's arm or of a sweep's point is a part of its trial's job."""
        is_part = step.artifact.stage == "train" and step.name not in self.config.runs
        if not is_part:
            return step
        heading, name, *_ = step.name.split("/")
        return self.dag.step(self.dag.trials(heading, name).TRIAL, step.name)

    def _is_forced(self, step: Step) -> bool:
        """Whether `--forceall`, `--forcerun` or `--force` names the step's rule or one of its outputs."""
        settings = self._workflow.dag_settings
        named = {*settings.forcerun, *(settings.targets if settings.forcetargets else ())}
        files = {Path(name).parent.resolve() / Path(name).name for name in named}
        return (
            settings.forceall
            or STAGES[step.artifact.stage].rule in named
            or any(step.artifact.folder.resolve() / name in files for name in step.artifact.outputs)
        )

    def _protect_outputs(self, step: Step) -> None:
        """Snakemake deletes a job's outputs before it starts, and may start one for reasons of its own."""
        step.artifact.unshare()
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
        # New content, as Snakemake forgives a newer file whose checksum it knows.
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


def _warn_of_edits(workflow: Any) -> None:
    """What a Snakefile's Python writes into `config` cannot reach egopipe's commands when run by hand."""
    if not workflow.config.keys() - {"user"}:
        return
    from snakemake.common.configfile import load_configfile
    from snakemake.utils import update_config

    given: dict[str, Any] = {}
    for file in workflow.configfiles:
        update_config(given, load_configfile(file))
    update_config(given, workflow.config_settings.overwrite_config or {})
    for key in Config.model_fields.keys() - {"user"}:
        if workflow.config.get(key) != given.get(key):
            console.warn(
                f"The Snakefile changes config[{key!r}], and egopipe does not read that change. Put it into "
                "a file, and name that on a `configfile:` line."
            )


def _refuse_a_subfolder(layers: list[Layer]) -> None:
    """Snakemake has already fixed its working folder, and with no config there it would train the sample."""
    if (project := enclosing_project(layers)) and project != packaged_project():
        raise InputError(
            f"{Path.cwd()} lies inside the project {project}. Run Snakemake there, or give it --directory."
        )


def _without_braces(root: Path) -> str:
    """Snakemake takes braces in any path for a wildcard, so its rules reach such a folder through a link."""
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
    """Snakemake would bury the message in a traceback and exit with 1. It holds no lock at this point."""
    try:
        yield
    except Exception as error:
        if os.environ.get("EGOPIPE_DEBUG") == "1":
            raise
        console.notice(f"Error: {explained(error)}")
        os._exit(explained(error).exit_status)
