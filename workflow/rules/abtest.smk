import math

from egopipe.stages.compare.abtest.trials import AbTest

TRIAL_NAME = "abtests/{test}/{arm}/seed-{seed}"


wildcard_constraints:
    test=r"[\w-]+",
    arm="a|b",
    seed=r"0|[1-9][0-9]*",


def abtest_of(wildcards):
    return pipeline.dag.cached(AbTest, wildcards.test)


def abtest_download(wildcards):
    return pipeline.model_download(abtest_of(wildcards).settings.run)


def trial_threads(wildcards):
    """A trial's share of --cores, so that no more start than the machine has cores or GPUs for."""
    return math.ceil(CORES / abtest_of(wildcards).trials_at_once(CORES))


def trial_gpus(wildcards):
    return gpus_for(*abtest_of(wildcards).arms.runs.values())


rule abtest_trial:
    """Train one arm with one seed."""
    input:
        inputs_of("trial", TRIAL_NAME, flags=abtest_download),
    output:
        pipeline.path("abtests/{test}/{arm}/seed-{seed}/trial.json"),
    log:
        pipeline.path("abtests/{test}/{arm}/seed-{seed}/trial.log"),
    benchmark:
        pipeline.path("abtests/{test}/{arm}/seed-{seed}/trial.benchmark.tsv")
    params:
        **params_of("trial", TRIAL_NAME),
    threads: trial_threads
    resources:
        gpu=trial_gpus,
    shell:
        "{params.egopipe:q} abtest --name={wildcards.test:q} --arm={wildcards.arm} --seed={wildcards.seed} "
        "--threads={params.cores} {params.config:q}"


rule abtest_measure:
    """Time the arms with the machine to themselves, and compare their numerics and augmentation."""
    input:
        inputs_of("measure", "{test}", flags=abtest_download),
    output:
        pipeline.path("abtests/{test}/measurements.json"),
    log:
        pipeline.path("abtests/{test}/measure.log"),
    benchmark:
        pipeline.path("abtests/{test}/measure.benchmark.tsv")
    params:
        **params_of("measure", "{test}"),
    threads: CORES
    resources:
        gpu=trial_gpus,
    shell:
        "{params.egopipe:q} abtest --name={wildcards.test:q} --measure --threads={params.cores} {params.config:q}"


rule abtest:
    """Judge arm b against arm a. It samples actions from the models if their losses are not comparable."""
    input:
        inputs_of("abtest", "{test}"),
    output:
        pipeline.path("abtests/{test}/result.json"),
        report(pipeline.path("abtests/{test}/report.html"), category="A/B tests", labels={"test": "{test}"}),
        pipeline.path("abtests/{test}/seeds.csv"),
    log:
        pipeline.path("abtests/{test}/abtest.log"),
    benchmark:
        pipeline.path("abtests/{test}/abtest.benchmark.tsv")
    params:
        **params_of("abtest", "{test}"),
    threads: trial_threads
    resources:
        gpu=trial_gpus,
    shell:
        "{params.egopipe:q} abtest --name={wildcards.test:q} --threads={params.cores} {params.config:q}"
