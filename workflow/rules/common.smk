from functools import partial

from egopipe.workflow import Pipeline

pipeline = Pipeline(workflow.config_settings.configfiles, workflow.config_settings.config)
plan = pipeline.plan

# Snakemake hashes neither a function of `threads` nor what it returns, so these never make a job stale.
STAGE = dict(
    egopipe=lambda wildcards, threads: pipeline.command(),
    config=lambda wildcards, threads: pipeline.config_option(),
)


wildcard_constraints:
    dataset=r"[\w-]+",
    run=r"(?!(?:data|abtests|sources)/)[\w-]+",


def inputs_of(step_of):
    """The inputs of the step that the wildcards name. Only the marker decides whether it runs."""

    def inputs(wildcards):
        step = partial(step_of, *wildcards)
        return [pipeline.marker(step), *map(ancient, pipeline.needs(step))]

    return inputs
