rule attempts:
    """Let the model that a round starts from attempt its task. The round's training learns from them."""
    input:
        inputs_of("attempts", "{run}"),
    output:
        pipeline.path("{run}/attempts.json"),
    log:
        pipeline.path("{run}/attempts.log"),
    benchmark:
        pipeline.path("{run}/attempts.benchmark.tsv")
    params:
        **params_of("attempts", "{run}"),
    threads: CORES_PER_GPU
    resources:
        gpu=lambda wildcards: gpus_for(pipeline.config.run(wildcards.run)),
    shell:
        "{params.egopipe:q} improve --run={wildcards.run:q} --attempts-only --threads={params.cores} {params.config:q}"


rule improve:
    """Show a run's success by round."""
    input:
        inputs_of("improve", "{run}"),
    output:
        pipeline.path("{run}/improve.json"),
        report(pipeline.path("{run}/improve.html"), category="Rounds", labels={"run": "{run}"}),
    log:
        pipeline.path("{run}/improve.log"),
    benchmark:
        pipeline.path("{run}/improve.benchmark.tsv")
    params:
        **params_of("improve", "{run}"),
    shell:
        "{params.egopipe:q} improve --run={wildcards.run:q} {params.config:q}"
