from functools import partial

from egopipe.gpus import visible_gpus
from egopipe.machine import usable_cores
from egopipe.workflow import Pipeline

pipeline = Pipeline(workflow.config_settings.configfiles, workflow.config_settings.config)
plan = pipeline.plan

# A cluster profile sets threads and resources itself. These are for one machine.
CORES = workflow.resource_settings.cores or usable_cores()
GPUS = len(visible_gpus())
ONE_GPU = min(GPUS, 1)
CORES_PER_GPU = max(1, CORES // max(1, GPUS))


def real_cores(wildcards, threads, resources):
    """A job's fair share of the cores that exist, however many `--cores` promises."""
    if "SLURM_JOB_ID" in os.environ and workflow.remote_exec:
        return min(threads, usable_cores())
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
        step = partial(step_of, *wildcards)
        marker, needs = pipeline.marker(step), pipeline.needs(step)
        needs |= dict.fromkeys(flags(*wildcards), pipeline.is_stale(step))
        return [marker, *(path if follows else ancient(path) for path, follows in needs.items())]

    return inputs
