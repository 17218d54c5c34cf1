import math
from functools import cache

from egopipe.stages.abtest.step import AbTestPlan


wildcard_constraints:
    test=r"[\w-]+",
    arm="a|b",
    seed=r"0|[1-9][0-9]*",


@cache
def abtest_plan(test):
    return AbTestPlan(pipeline.loaded, plan, test)


def abtest_download(test, *_):
    return pipeline.model_download(abtest_plan(test).settings.run)


def trial_threads(wildcards):
    """A trial's share of --cores, so that no more start than the machine has cores or GPUs for."""
    return math.ceil(CORES / abtest_plan(wildcards.test).trials_at_once(CORES))


def trial_gpus(wildcards):
    return gpus_for(*abtest_plan(wildcards.test).arms.runs.values())


rule abtest_trial:
    """Train one arm with one seed."""
    input:
        inputs_of(lambda test, arm, seed: abtest_plan(test).trial(arm, int(seed)), flags=abtest_download),
    output:
        pipeline.path("abtests/{test}/{arm}/seed-{seed}/trial.json"),
    params:
        **STAGE,
    threads: trial_threads
    resources:
        gpu=trial_gpus,
    shell:
        "{params.egopipe:q} abtest --name={wildcards.test:q} --arm={wildcards.arm} --seed={wildcards.seed} "
        "--threads={params.cores} {params.config:q}"


rule abtest_measure:
    """Time the arms with the machine to themselves, and compare their numerics and augmentation."""
    input:
        inputs_of(lambda test: abtest_plan(test).measurement(), flags=abtest_download),
    output:
        pipeline.path("abtests/{test}/measurements.json"),
    params:
        **STAGE,
    threads: CORES
    resources:
        gpu=trial_gpus,
    shell:
        "{params.egopipe:q} abtest --name={wildcards.test:q} --measure --threads={params.cores} {params.config:q}"


rule abtest:
    """Judge arm b against arm a. It samples actions from the models if their losses are not comparable."""
    input:
        inputs_of(lambda test: abtest_plan(test).comparison()),
    output:
        pipeline.path("abtests/{test}/result.json"),
        report(pipeline.path("abtests/{test}/report.html"), category="A/B tests", labels={"test": "{test}"}),
        pipeline.path("abtests/{test}/seeds.csv"),
    params:
        **STAGE,
    threads: trial_threads
    resources:
        gpu=trial_gpus,
    shell:
        "{params.egopipe:q} abtest --name={wildcards.test:q} --threads={params.cores} {params.config:q}"
