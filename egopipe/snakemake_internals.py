"""Every use of Snakemake's private parts: its `workflow` object, its `Job` class and its rules' resources.

Snakemake may change these in any release, so pyproject.toml allows only the minor version that is tested.
To raise that cap, check this module and run the tests of the bridge and of the cluster.
"""

from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from typing import Any


class Invocation:
    """What one call of `snakemake` was asked to do. It wraps the `workflow` object of a Snakefile."""

    def __init__(self, workflow: Any) -> None:
        self._workflow = workflow

    @property
    def in_cluster_job(self) -> bool:
        """Whether this is the Snakemake that a cluster job starts again on its node."""
        return self._workflow.remote_exec

    @property
    def is_dry_run(self) -> bool:
        return self._workflow.dryrun

    @property
    def cores(self) -> int | None:
        """The value of `--cores`."""
        return self._workflow.resource_settings.cores

    @property
    def gpus(self) -> int | None:
        """The value of `--resources gpu=N`."""
        return self._workflow.global_resources.get("gpu").value

    @property
    def forces_all(self) -> bool:
        return self._workflow.dag_settings.forceall

    @property
    def forced_names(self) -> set[str]:
        """The rules and files that `--forcerun` or `--force` names."""
        settings = self._workflow.dag_settings
        return {*settings.forcerun, *(settings.targets if settings.forcetargets else ())}

    @property
    def command_line_files(self) -> list[Path]:
        """The files of `--configfile`."""
        return [Path(file) for file in self._workflow.config_settings.configfiles]

    @property
    def snakefile_files(self) -> list[Path]:
        """The files of the `configfile:` lines that Snakemake has read so far."""
        return [Path(file) for file in self._workflow.configfiles[len(self.command_line_files) :]]

    @property
    def command_line_values(self) -> dict[str, Any]:
        """The values of `--config`."""
        return dict(self._workflow.config_settings.config)

    @property
    def config(self) -> dict[str, Any]:
        """The dictionary that a Snakefile knows as `config`."""
        return self._workflow.config

    def config_as_given(self) -> dict[str, Any]:
        """Return `config` as the files and the command line gave it, before any Python changed it."""
        from snakemake.common.configfile import load_configfile
        from snakemake.utils import update_config

        given: dict[str, Any] = {}
        for file in self._workflow.configfiles:
            update_config(given, load_configfile(file))
        update_config(given, self._workflow.config_settings.overwrite_config or {})
        return given

    def prefer_gres(self) -> None:
        """In every rule so far, let `gres=gpu:8` replace `gpu`, which Slurm would get as a second request."""
        for rule in self._workflow.rules:
            if "gres" in rule.resources.keys():  # noqa: SIM118, it is not a dictionary
                given = rule.resources.copy()
                for name in ("gpu", "cpus_per_task"):
                    rule.resources[name] = _resource_beside_gres(given, name)


def before_outputs_are_deleted(callback: Callable[[str, list[Path]], None]) -> None:
    """Call `callback(rule name, outputs)` before Snakemake deletes a job's outputs, at its start or failure.

    Snakemake's public `update()` flag is no substitute, as it copies the whole output before each job.
    """
    from snakemake.jobs import Job

    def wrapped(delete: Callable[..., Awaitable[None]]) -> Callable[..., Awaitable[None]]:
        async def call_back_first(job: Any, *arguments: Any, **options: Any) -> None:
            callback(job.rule.name, [Path(file) for file in job.output])
            await delete(job, *arguments, **options)

        return call_back_first

    for method in ("remove_existing_output", "cleanup"):
        setattr(Job, method, wrapped(getattr(Job, method)))


def gpus_of(resources: Mapping[str, Any]) -> int:
    """Return the number of a job's GPUs, whether it asked through `gres` or through `gpu`."""
    return _gpus_in_gres(resources.get("gres")) or resources.get("gpu", 0)


def _gpus_in_gres(gres: object) -> int:
    """Return the count in Slurm's `gpu[:type][:count]`, or 0 for any other generic resource."""
    name, *rest = str(gres).split(":")
    if name != "gpu":
        return 0
    return int(rest[-1]) if rest and rest[-1].isdecimal() else 1


def _resource_beside_gres(given: Any, name: str) -> Callable[..., Any]:
    """Return the function that gives a rule's `gpu` or `cpus_per_task`, from the resources it was given."""

    # Snakemake passes these arguments by name.
    def value(wildcards: Any, input: Any, attempt: int, threads: int, rulename: str, async_run: Any) -> Any:
        def stated(key: str) -> Any:
            evaluated = given.get(key).evaluate(
                wildcards,
                input=input,
                attempt=attempt,
                threads=threads,
                rulename=rulename,
                async_run=async_run,
            )
            return evaluated.value

        if not (count := _gpus_in_gres(stated("gres"))):
            return stated(name)
        if name == "gpu":
            return 0
        # Without --gpus the executor's srun ignores cpus_per_gpu, and all ranks would share one rank's CPUs.
        return stated(name) or count * (stated("cpus_per_gpu") or 0) or None

    return value
