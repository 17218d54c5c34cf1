import os
import re

from snakemake.jobs import Job

from egopipe.base.gpus import visible_gpus
from egopipe.base.machine import usable_cores
from egopipe.snakemake_bridge import Pipeline

# A cluster job starts Snakemake again on its node, which reads these files anew.
IN_CLUSTER_JOB = workflow.remote_exec

pipeline = Pipeline(workflow)
pipeline.guard(Job)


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


def gpus_in_gres(gres):
    """The count in Slurm's `gpu[:type][:count]`, or 0 for any other generic resource."""
    name, *rest = str(gres).split(":")
    return 0 if name != "gpu" else int(rest[-1]) if rest and rest[-1].isdecimal() else 1


def gpus_of(resources):
    """The GPUs that a job has, whichever way it asked for them."""
    return gpus_in_gres(resources.get("gres")) or resources.get("gpu", 0)


def ask_through_gres(job_rule):
    """Let `gres=gpu:8` take the place of `gpu`, which the executor would send as a second request."""
    given = job_rule.resources.copy()

    def replacing(name):
        def value(wildcards, input, attempt, threads, rulename, async_run):
            known = dict(input=input, attempt=attempt, threads=threads)
            known.update(rulename=rulename, async_run=async_run)

            def stated(key):
                return given.get(key).evaluate(wildcards, **known).value

            if not (count := gpus_in_gres(stated("gres"))):
                return stated(name)
            if name == "gpu":
                return 0
            # Without --gpus the executor's srun ignores cpus_per_gpu, and all ranks would share one's CPUs.
            return stated(name) or count * (stated("cpus_per_gpu") or 0) or None

        return value

    if "gres" in given.keys():
        for name in ("gpu", "cpus_per_task"):
            job_rule.resources[name] = replacing(name)


def real_cores(wildcards, threads, resources):
    """A job's fair share of the cores that exist, however many `--cores` promises."""
    if IN_CLUSTER_JOB:
        return min(int(os.environ.get("SLURM_CPUS_ON_NODE", threads)), usable_cores())
    claimed = max(threads, CORES_PER_GPU * gpus_of(resources))
    return max(1, min(claimed, CORES) * min(CORES, usable_cores()) // CORES)


def params_of(stage=None, name=""):
    """The parts of a job's command. `name` gives its step's name from the wildcards, as in "{run}".

    Snakemake records no function of `threads` or `resources`, so these never make a job stale. It does record
    the text of `shell`, and would start every job of a rule again if that changed.
    """
    return dict(
        egopipe=lambda wildcards, resources: pipeline.command(
            stage, name.format(**wildcards), gpus=gpus_of(resources)
        ),
        config=lambda wildcards, threads: pipeline.config_option(),
        cores=real_cores,
    )


wildcard_constraints:
    dataset=r"[\w-]+",
    run=r"(?!(?:data|abtests|sources)/)[\w-]+",
    part=r"\d+",


def inputs_of(stage, name, *, flags=lambda wildcards: []):
    """The inputs of the step that the wildcards name, and the flags of the jobs that prepare for it.

    Snakemake looks at no marker downstream of a job that it will run, so a stale step follows its stale inputs.
    A current step follows none: a new image size, say, must not rerun the statistics.
    """

    def inputs(wildcards):
        if IN_CLUSTER_JOB:  # it is decided that the job runs, and deciding again would read the whole source
            return []
        step = pipeline.step(stage, name.format(**wildcards))
        marker, needs = pipeline.marker(step), pipeline.needs(step)
        needs |= dict.fromkeys(flags(wildcards), pipeline.is_stale(step))
        return [marker, *(path if follows else ancient(path) for path, follows in needs.items())]

    return inputs


if pipeline.root != pipeline.layout.root.as_posix():

    rule in_a_folder_with_braces:
        """Let a target be named by its real path, though the other rules reach it through a link."""
        input:
            pipeline.path("{file}"),
        output:
            "{results}/{file}",
        wildcard_constraints:
            results=re.escape(pipeline.layout.root.as_posix()).replace(r"\{", r"\x7b").replace(r"\}", r"\x7d"),
