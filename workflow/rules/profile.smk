from egopipe.stages.profile.step import profiling


rule profile:
    """Time and trace a run's training step. It claims every core, so that it has the machine to itself."""
    input:
        inputs_of(partial(profiling, plan), flags=pipeline.model_download),
    output:
        pipeline.path("{run}/profile.json"),
        report(pipeline.path("{run}/profile.html"), category="Profiles", labels={"run": "{run}"}),
        pipeline.path("{run}/profile.trace.json.gz"),
    params:
        **STAGE,
    threads: CORES
    resources:
        gpu=ONE_GPU,
    shell:
        "{params.egopipe:q} profile --run={wildcards.run:q} --threads={params.cores} {params.config:q}"
