rule profile:
    """Time and trace a run's training step. It claims every core, so that it has the machine to itself."""
    input:
        inputs_of("profile", "{run}", flags=model_download),
    output:
        pipeline.path("{run}/profile.json"),
        report(pipeline.path("{run}/profile.html"), category="Profiles", labels={"run": "{run}"}),
        pipeline.path("{run}/profile.trace.json.gz"),
    log:
        pipeline.path("{run}/profile.log"),
    benchmark:
        pipeline.path("{run}/profile.benchmark.tsv")
    params:
        **params_of("profile", "{run}"),
    threads: CORES
    resources:
        gpu=ONE_GPU,
    shell:
        "{params.egopipe:q} profile --run={wildcards.run:q} --threads={params.cores} {params.config:q}"
