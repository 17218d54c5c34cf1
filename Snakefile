# snakemake --cores 8 results/pi05/model.ckpt
include: "workflow/pipeline.smk"


rule all:
    input:
        expand(pipeline.path("{run}/model.ckpt"), run=pipeline.config.runs),
