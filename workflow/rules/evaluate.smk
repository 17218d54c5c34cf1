rule evaluate:
    """Measure a run's action error on held-out episodes, beside two baselines."""
    input:
        inputs_of("evaluate", "{run}"),
    output:
        pipeline.path("{run}/eval.json"),
        report(pipeline.path("{run}/eval.html"), category="Evaluation", labels={"run": "{run}"}),
    log:
        pipeline.path("{run}/evaluate.log"),
    benchmark:
        pipeline.path("{run}/evaluate.benchmark.tsv")
    params:
        **params_of("evaluate", "{run}"),
    threads: CORES_PER_GPU
    resources:
        gpu=lambda wildcards: gpus_for(pipeline.config.run(wildcards.run)),
    shell:
        "{params.egopipe:q} evaluate --run={wildcards.run:q} --threads={params.cores} {params.config:q}"
