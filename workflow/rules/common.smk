import os
from functools import partial

from egopipe.base.gpus import visible_gpus
from egopipe.base.machine import usable_cores
from egopipe.stages.workflow import Pipeline

# A cluster job starts Snakemake again on its node, which reads these files anew.
IN_CLUSTER_JOB = workflow.remote_exec

if IN_CLUSTER_JOB:
    pipeline = Pipeline.as_submitted()
else:
    pipeline = Pipeline(workflow.config_settings.configfiles, workflow.config_settings.config)
plan = pipeline.plan


def gpus_to_share():
    """`--resources gpu=N` comes first, since a login node sees none of its cluster's GPUs."""
    if IN_CLUSTER_JOB:
        return int(os.environ.get("SLURM_GPUS_ON_NODE", "0"))
    stated = workflow.global_resources.get("gpu").value
    return len(visible_gpus()) if stated is None else stated


CORES = workflow.resource_settings.cores or usable_cores()
GPUS = gpus_to_share()
ONE_GPU = min(GPUS, 1)
CORES_PER_GPU = max(1, CORES // max(1, GPUS))


def gpus_for(*runs):
    """One GPU, unless there are none or the settings of all these runs ask for the CPU."""
    return ONE_GPU if any(run.train.device != "cpu" for run in runs) else 0


def real_cores(wildcards, threads, resources):
    """A job's fair share of the cores that exist, however many `--cores` promises."""
    if IN_CLUSTER_JOB:
        return min(int(os.environ.get("SLURM_CPUS_ON_NODE", threads)), usable_cores())
    claimed = max(threads, CORES_PER_GPU * resources.get("gpu", 0))
    return max(1, min(claimed, CORES) * min(CORES, usable_cores()) // CORES)


# Snakemake does not record a function of `threads` or `resources`, so these never make a job stale.
STAGE = dict(
    egopipe=lambda wildcards, resources: pipeline.command(gpus=resources.get("gpu", 0)),
    config=lambda wildcards, threads: pipeline.config_option(),
    cores=real_cores,
)


wildcard_constraints:
    dataset=r"[\w-]+",
    run=r"(?!(?:data|abtests|sources)/)[\w-]+",
    part=r"\d+",


def inputs_of(step_of, *, flags=lambda *names: []):
    """The inputs of the step that the wildcards name, and the flags of the jobs that prepare for it.

    Snakemake looks at no marker downstream of a job that it will run, so a stale step follows its stale inputs.
    A current step follows none: a new image size, say, must not rerun the statistics.
    """

    def inputs(wildcards):
        if IN_CLUSTER_JOB:  # it is decided that the job runs, and deciding again would read the whole source
            return []
        step = partial(step_of, *wildcards)
        marker, needs = pipeline.marker(step), pipeline.needs(step)
        needs |= dict.fromkeys(flags(*wildcards), pipeline.is_stale(step))
        return [marker, *(path if follows else ancient(path) for path, follows in needs.items())]

    return inputs
