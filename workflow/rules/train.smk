localrules:
    fetch_model,


rule fetch_model:
    """Download a run's pretrained weights and tokenizer where Snakemake itself runs."""
    input:
        lambda wildcards: pipeline.marker(pipeline.step("train", wildcards.run)),
    output:
        touch(pipeline.path(".cache/flags/{run}/fetched")),
    log:
        pipeline.path("{run}/fetch.log"),
    benchmark:
        pipeline.path("{run}/fetch.benchmark.tsv")
    params:
        **params_of(),
    shell:
        "{params.egopipe:q} fetch --run={wildcards.run:q} {params.config:q}"


rule train:
    """Train a run, with one rank for each GPU. Its progress lies in history/, which Snakemake never deletes."""
    input:
        inputs_of("train", "{run}", flags=model_download),
    output:
        pipeline.path("{run}/model.ckpt"),
        pipeline.path("{run}/metrics.csv"),
        report(pipeline.path("{run}/report.html"), category="Training", labels={"run": "{run}"}),
    log:
        pipeline.path("{run}/train.log"),
    benchmark:
        pipeline.path("{run}/train.benchmark.tsv")
    params:
        **params_of("train", "{run}"),
        devices=lambda wildcards, resources: max(1, gpus_of(resources)),
    threads: CORES_PER_GPU
    resources:
        gpu=lambda wildcards: gpus_for(pipeline.config.run(wildcards.run)),
    shell:
        "{params.egopipe:q} train --run={wildcards.run:q} --devices={params.devices} "
        "--threads={params.cores} {params.config:q}"
