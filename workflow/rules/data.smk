localrules:
    fetch_dataset,


rule fetch_dataset:
    """Download a hub dataset where Snakemake itself runs, since compute nodes often have no network."""
    input:
        inputs_of("convert", "{dataset}"),
    output:
        touch(pipeline.path(".cache/flags/data/{dataset}/fetched")),
    log:
        pipeline.path("data/{dataset}/fetch.log"),
    benchmark:
        pipeline.path("data/{dataset}/fetch.benchmark.tsv")
    params:
        **params_of(),
    shell:
        "{params.egopipe:q} fetch --dataset={wildcards.dataset:q} {params.config:q}"


rule convert_part:
    """Convert one part of the episodes, when the dataset's `conversion_jobs` asks for several jobs."""
    input:
        inputs_of("convert", "{dataset}", flags=lambda wildcards: pipeline.dataset_download(wildcards.dataset)),
    output:
        touch(pipeline.path(".cache/flags/data/{dataset}/part-{part}")),
    log:
        pipeline.path("data/{dataset}/convert-part-{part}.log"),
    benchmark:
        pipeline.path("data/{dataset}/convert-part-{part}.benchmark.tsv")
    params:
        **params_of(),
    threads: CORES
    shell:
        "{params.egopipe:q} convert --dataset={wildcards.dataset:q} --part={wildcards.part} "
        "--threads={params.cores} {params.config:q}"


rule convert:
    """Decode a dataset's recordings into a store."""
    input:
        inputs_of("convert", "{dataset}", flags=lambda wildcards: pipeline.conversion_flags(wildcards.dataset)),
    output:
        pipeline.path("data/{dataset}/manifest.json"),
    log:
        pipeline.path("data/{dataset}/convert.log"),
    benchmark:
        pipeline.path("data/{dataset}/convert.benchmark.tsv")
    params:
        **params_of("convert", "{dataset}"),
    threads: CORES
    shell:
        "{params.egopipe:q} convert --dataset={wildcards.dataset:q} --threads={params.cores} {params.config:q}"


rule dataset_report:
    """Show what a store holds. `convert` writes this page too; the rule is for asking for it alone."""
    input:
        inputs_of("report", "{dataset}"),
    output:
        report(pipeline.path("data/{dataset}/report.html"), category="Datasets", labels={"dataset": "{dataset}"}),
    log:
        pipeline.path("data/{dataset}/report.log"),
    benchmark:
        pipeline.path("data/{dataset}/report.benchmark.tsv")
    params:
        **params_of("report", "{dataset}"),
    shell:
        "{params.egopipe:q} convert --dataset={wildcards.dataset:q} --threads={params.cores} {params.config:q}"


rule normstats:
    """Compute a dataset's normalization statistics."""
    input:
        inputs_of("normstats", "{dataset}"),
    output:
        pipeline.path("data/{dataset}/norm_stats.json"),
    log:
        pipeline.path("data/{dataset}/normstats.log"),
    benchmark:
        pipeline.path("data/{dataset}/normstats.benchmark.tsv")
    params:
        **params_of("normstats", "{dataset}"),
    threads: CORES
    shell:
        "{params.egopipe:q} normstats --dataset={wildcards.dataset:q} --threads={params.cores} {params.config:q}"
