localrules:
    fetch_dataset,


rule fetch_dataset:
    """Download a hub dataset where Snakemake itself runs, since compute nodes often have no network."""
    input:
        inputs_of(plan.conversion),
    output:
        touch(pipeline.path(".cache/flags/data/{dataset}/fetched")),
    params:
        **STAGE,
    shell:
        "{params.egopipe:q} fetch --dataset={wildcards.dataset:q} {params.config:q}"


rule convert_part:
    """Convert one share of the episodes, when the dataset's `conversion_jobs` asks for several jobs."""
    input:
        inputs_of(
            lambda dataset, part: plan.conversion(dataset),
            flags=lambda dataset, part: pipeline.dataset_download(dataset),
        ),
    output:
        touch(pipeline.path(".cache/flags/data/{dataset}/part-{part}")),
    params:
        **STAGE,
    threads: CORES
    shell:
        "{params.egopipe:q} convert --dataset={wildcards.dataset:q} --part={wildcards.part} "
        "--threads={params.cores} {params.config:q}"


rule convert:
    """Decode a dataset's recordings into a store."""
    input:
        inputs_of(plan.conversion, flags=pipeline.conversion_flags),
    output:
        pipeline.path("data/{dataset}/manifest.json"),
    params:
        **STAGE,
    threads: CORES
    shell:
        "{params.egopipe:q} convert --dataset={wildcards.dataset:q} --threads={params.cores} {params.config:q}"


rule dataset_report:
    """Show what a store holds. `convert` writes this page too; the rule is for asking for it alone."""
    input:
        inputs_of(plan.dataset_report),
    output:
        report(pipeline.path("data/{dataset}/report.html"), category="Datasets", labels={"dataset": "{dataset}"}),
    params:
        **STAGE,
    shell:
        "{params.egopipe:q} convert --dataset={wildcards.dataset:q} --threads={params.cores} {params.config:q}"


rule normstats:
    """Compute a dataset's normalization statistics."""
    input:
        inputs_of(plan.statistics),
    output:
        pipeline.path("data/{dataset}/norm_stats.json"),
    params:
        **STAGE,
    threads: CORES
    shell:
        "{params.egopipe:q} normstats --dataset={wildcards.dataset:q} --threads={params.cores} {params.config:q}"
