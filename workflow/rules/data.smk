rule convert:
    """Decode a dataset's recordings into a store."""
    input:
        inputs_of(plan.conversion),
    output:
        pipeline.path("data/{dataset}/manifest.json"),
    params:
        **STAGE,
    threads: workflow.cores
    shell:
        "{params.egopipe:q} convert --dataset={wildcards.dataset:q} --threads={threads} {params.config:q}"


rule dataset_report:
    """Show what a store holds. `convert` writes this page too; the rule is for asking for it alone."""
    input:
        inputs_of(plan.dataset_report),
    output:
        pipeline.path("data/{dataset}/report.html"),
    params:
        **STAGE,
    shell:
        "{params.egopipe:q} convert --dataset={wildcards.dataset:q} --threads={threads} {params.config:q}"


rule normstats:
    """Compute a dataset's normalization statistics."""
    input:
        inputs_of(plan.statistics),
    output:
        pipeline.path("data/{dataset}/norm_stats.json"),
    params:
        **STAGE,
    threads: workflow.cores
    shell:
        "{params.egopipe:q} normstats --dataset={wildcards.dataset:q} --threads={threads} {params.config:q}"
