from egopipe.stages.evaluate.step import evaluation


rule evaluate:
    """Measure a run's action error on held-out episodes, beside two baselines."""
    input:
        inputs_of(partial(evaluation, plan)),
    output:
        pipeline.path("{run}/eval.json"),
        report(pipeline.path("{run}/eval.html"), category="Evaluation", labels={"run": "{run}"}),
    params:
        **STAGE,
    threads: CORES_PER_GPU
    resources:
        gpu=lambda wildcards: gpus_for(pipeline.config.run(wildcards.run)),
    shell:
        "{params.egopipe:q} evaluate --run={wildcards.run:q} --threads={params.cores} {params.config:q}"
