localrules:
    fetch_model,


rule fetch_model:
    """Download a run's pretrained weights and tokenizer where Snakemake itself runs."""
    input:
        lambda wildcards: pipeline.marker(partial(plan.training, wildcards.run)),
    output:
        touch(pipeline.path(".cache/flags/{run}/fetched")),
    params:
        **STAGE,
    shell:
        "{params.egopipe:q} fetch --run={wildcards.run:q} {params.config:q}"


rule train:
    """Train a run, with one rank for each `gpu`. Its progress lies in history/, which Snakemake never deletes."""
    input:
        inputs_of(plan.training, flags=pipeline.model_download),
    output:
        pipeline.path("{run}/model.ckpt"),
        pipeline.path("{run}/metrics.csv"),
        report(pipeline.path("{run}/report.html"), category="Training", labels={"run": "{run}"}),
    params:
        **STAGE,
        devices=lambda wildcards, resources: max(1, resources.gpu),
    threads: CORES_PER_GPU
    resources:
        gpu=lambda wildcards: gpus_for(pipeline.config.run(wildcards.run)),
    shell:
        "{params.egopipe:q} train --run={wildcards.run:q} --devices={params.devices} "
        "--threads={params.cores} {params.config:q}"
