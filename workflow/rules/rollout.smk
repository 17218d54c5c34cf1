CHECKED = pipeline.path(".cache/flags/{run}/rollout-checked")


def inputs_of_check(wildcards):
    """Return the rollout's inputs that need no training: its marker and the stores."""
    return [path for path in inputs_of("rollout", "{run}")(wildcards) if path.endswith(("/marker", "/manifest.json"))]


rule rollout_check:
    """Check a run's simulator against its dataset. It comes first, so a mismatch is found before training."""
    input:
        inputs_of_check,
    output:
        touch(CHECKED),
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
        inputs_of("rollout", "{run}", flags=lambda wildcards: [CHECKED.format(**wildcards)]),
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
