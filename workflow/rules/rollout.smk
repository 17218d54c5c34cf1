def check_before_training(wildcards):
    is_trained = not pipeline.is_stale(pipeline.step("train", wildcards.run))
    return [] if is_trained else [pipeline.path(f".cache/flags/{wildcards.run}/rollout-checked")]


def inputs_of_check(wildcards):
    """The rollout's marker, and the stores."""
    if IN_CLUSTER_JOB:
        return []
    stores = [pipeline.path(f"data/{name}/manifest.json") for name in pipeline.config.run(wildcards.run).shares]
    return [pipeline.marker(pipeline.step("rollout", wildcards.run)), *stores]


rule rollout_check:
    """Check a run's simulator against its dataset. It comes first, so that a misfit costs no training."""
    input:
        inputs_of_check,
    output:
        touch(pipeline.path(".cache/flags/{run}/rollout-checked")),
    log:
        pipeline.path("{run}/rollout-check.log"),
    benchmark:
        pipeline.path("{run}/rollout-check.benchmark.tsv")
    params:
        **params_of(),
    priority: 1
    threads: CORES
    shell:
        "{params.egopipe:q} rollout --run={wildcards.run:q} --check {params.config:q}"


rule rollout:
    """Run a run's policy in its simulator, and measure how often it does the task."""
    input:
        inputs_of("rollout", "{run}", flags=check_before_training),
    output:
        pipeline.path("{run}/rollout.json"),
        report(pipeline.path("{run}/rollout.html"), category="Rollouts", labels={"run": "{run}"}),
    log:
        pipeline.path("{run}/rollout.log"),
    benchmark:
        pipeline.path("{run}/rollout.benchmark.tsv")
    params:
        **params_of("rollout", "{run}"),
    threads: CORES_PER_GPU
    resources:
        gpu=lambda wildcards: gpus_for(pipeline.config.run(wildcards.run)),
    shell:
        "{params.egopipe:q} rollout --run={wildcards.run:q} --threads={params.cores} {params.config:q}"
