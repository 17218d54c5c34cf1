import math

from egopipe.stages.compare.sweep.trials import Sweep

POINT_NAME = "sweeps/{sweep}/{point}/seed-{seed}"


wildcard_constraints:
    sweep=r"[\w-]+",
    point=r"[\w.-]+",


def sweep_of(wildcards):
    return pipeline.dag.cached(Sweep, wildcards.sweep)


rule sweep_point:
    """Train one point of a sweep with one seed, evaluate it, and run any rollout."""
    input:
        inputs_of("point", POINT_NAME, flags=lambda wildcards: pipeline.model_download(sweep_of(wildcards).settings.run)),
    output:
        pipeline.path(POINT_NAME + "/point.json"),
    log:
        pipeline.path(POINT_NAME + "/point.log"),
    benchmark:
        pipeline.path(POINT_NAME + "/point.benchmark.tsv")
    params:
        **params_of("point", POINT_NAME),
    threads: lambda wildcards: math.ceil(CORES / sweep_of(wildcards).trials_at_once(CORES))
    resources:
        gpu=lambda wildcards: gpus_for(*sweep_of(wildcards).runs.values()),
    shell:
        "{params.egopipe:q} sweep --name={wildcards.sweep:q} --point={wildcards.point:q} --seed={wildcards.seed} "
        "--threads={params.cores} {params.config:q}"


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
