rule train:
    """Train a run. Its progress lies in history/, which Snakemake does not know of and so never deletes."""
    input:
        inputs_of(plan.training),
    output:
        pipeline.path("{run}/model.ckpt"),
        pipeline.path("{run}/metrics.csv"),
        pipeline.path("{run}/report.html"),
    params:
        **STAGE,
    threads: workflow.cores
    shell:
        "{params.egopipe:q} train --run={wildcards.run:q} --threads={threads} {params.config:q}"
