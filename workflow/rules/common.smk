# What all rules share: `pipeline`, the machine's size, and the functions that give a job its inputs and params.
import os
import re

from egopipe.base.gpus import visible_gpus
from egopipe.base.machine import usable_cores
from egopipe.layout import RESERVED_RUN_NAMES
from egopipe.snakemake_bridge import Pipeline
from egopipe.snakemake_internals import gpus_of

pipeline = Pipeline(workflow)
pipeline.guard_outputs()

# A cluster job starts Snakemake again on its node, which reads these files again.
IN_CLUSTER_JOB = pipeline.snakemake.in_cluster_job


def gpus_to_share():
    """Return the number of GPUs. `--resources gpu=N` wins, since a login node sees none of its cluster's."""
    if IN_CLUSTER_JOB:
        return int(os.environ.get("SLURM_GPUS_ON_NODE", "0"))
    stated = pipeline.snakemake.gpus
    return len(visible_gpus()) if stated is None else stated


CORES = pipeline.snakemake.cores or usable_cores()
GPUS = gpus_to_share()
ONE_GPU = min(GPUS, 1)
CORES_PER_GPU = max(1, CORES // max(1, GPUS))


def gpus_for(*runs):
    """Return 1, or 0 if there is no GPU or all these runs ask for the CPU."""
    return ONE_GPU if any(run.train.device != "cpu" for run in runs) else 0


def model_download(wildcards):
    return pipeline.model_download(wildcards.run)


def real_cores(wildcards, threads, resources):
    """Return a job's part of the cores that really exist, which may be fewer than `--cores`."""
    if IN_CLUSTER_JOB:
        return min(int(os.environ.get("SLURM_CPUS_ON_NODE", threads)), usable_cores())
    claimed = max(threads, CORES_PER_GPU * gpus_of(resources))
    return max(1, min(claimed, CORES) * min(CORES, usable_cores()) // CORES)


def params_of(stage=None, name=""):
    """Return the parts of a job's command. `name` is the step's name with wildcards, as in "{run}".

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
    run="(?!(?:" + "|".join(RESERVED_RUN_NAMES) + r")/)[\w-]+(?:/round-\d+)?",
    part=r"\d+",


def inputs_of(stage, name, *, flags=lambda wildcards: []):
    """Return a rule's input function: the step's marker, what the step needs, and any `flags`.

    A flag is the output of a job that prepares for the step, such as a download. Snakemake ignores markers
    downstream of a job that it will run, so a stale step depends on its stale inputs. All other inputs are
    `ancient`: a new image size, for example, must not rerun the statistics.
    """

    def inputs(wildcards):
        if IN_CLUSTER_JOB:  # the job is scheduled already, and planning again would hash the whole source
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
