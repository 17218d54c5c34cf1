import math

from egopipe.stages.compare.abtest.trials import AbTest
from egopipe.stages.compare.sweep.trials import Sweep
from egopipe.stages.table import STAGES


wildcard_constraints:
    test=r"[\w-]+",
    arm="a|b",
    sweep=r"[\w-]+",
    point=r"[\w.-]+",
    seed=r"0|[1-9][0-9]*",


def trials_of(wildcards):
    """Return the A/B test or the sweep that a job belongs to."""
    if "test" in wildcards.keys():
        return pipeline.dag.cached(AbTest, wildcards.test)
    return pipeline.dag.cached(Sweep, wildcards.sweep)


def trial_download(wildcards):
    return pipeline.model_download(trials_of(wildcards).settings.run)


def trial_threads(wildcards):
    """Return a trial's part of --cores, so that no more start than the machine has cores or GPUs for."""
    return math.ceil(CORES / trials_of(wildcards).trials_at_once(CORES))


def trial_gpus(wildcards):
    return gpus_for(*trials_of(wildcards).runs.values())


def add_trial_rule(stage, step_name, arguments):
    """Add the rule of one trial. A change to `arguments` would start every finished trial's job again."""
    command = "{params.egopipe:q} " + arguments + " --seed={wildcards.seed} --threads={params.cores} {params.config:q}"
    prefix = pipeline.path(step_name + "/" + stage)

    rule:
        """Train one variant of a run with one seed, and evaluate it."""
        name:
            STAGES[stage].rule
        input:
            inputs_of(stage, step_name, flags=trial_download),
        output:
            prefix + ".json",
        log:
            prefix + ".log",
        benchmark:
            prefix + ".benchmark.tsv"
        params:
            **params_of(stage, step_name),
        threads: trial_threads
        resources:
            gpu=trial_gpus,
        shell:
            command


add_trial_rule("trial", "abtests/{test}/{arm}/seed-{seed}", "abtest --name={wildcards.test:q} --arm={wildcards.arm}")
add_trial_rule("point", "sweeps/{sweep}/{point}/seed-{seed}", "sweep --name={wildcards.sweep:q} --point={wildcards.point:q}")


rule abtest_measure:
    """Time the arms with the machine to themselves, and compare their numerics and augmentation."""
    input:
        inputs_of("measure", "{test}", flags=trial_download),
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
    """Compare arm b with arm a. It samples actions from the models if their losses are not comparable."""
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


rule sweep:
    """Compare a sweep's points in one table and one page."""
    input:
        inputs_of("sweep", "{sweep}"),
    output:
        pipeline.path("sweeps/{sweep}/result.json"),
        report(pipeline.path("sweeps/{sweep}/report.html"), category="Sweeps", labels={"sweep": "{sweep}"}),
        pipeline.path("sweeps/{sweep}/runs.csv"),
    log:
        pipeline.path("sweeps/{sweep}/sweep.log"),
    benchmark:
        pipeline.path("sweeps/{sweep}/sweep.benchmark.tsv")
    params:
        **params_of("sweep", "{sweep}"),
    shell:
        "{params.egopipe:q} sweep --name={wildcards.sweep:q} --threads={params.cores} {params.config:q}"
