# snakemake --cores 8 results/pi05/model.ckpt
include: "workflow/pipeline.smk"
