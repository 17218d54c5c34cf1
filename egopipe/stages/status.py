"""`egopipe status`: what is stale, and why."""

from egopipe.base.errors import InputError
from egopipe.config.loading import LoadedConfig
from egopipe.plan.steps import Step
from egopipe.stages.abtest.step import AbTestPlan
from egopipe.stages.evaluate.step import evaluation
from egopipe.stages.profile.step import profiling
from egopipe.stages.project import Plan


def print_status(loaded: LoadedConfig) -> None:
    print(f"Config: {' + '.join(layer.origin for layer in loaded.file_layers)}")
    with Plan(loaded.config, loaded.layout) as plan:
        steps = all_steps(loaded, plan)
        width = max((len(step.label) for step in steps), default=0)
        for step in steps:
            print(f"{step.label:<{width}}  {_state(step)}")


def all_steps(loaded: LoadedConfig, plan: Plan, *, with_arms: bool = False) -> list[Step]:
    """Everything that the config describes."""
    of_datasets = (plan.conversion, plan.dataset_report, plan.statistics)
    steps = [step(dataset) for dataset in plan.config.datasets for step in of_datasets]
    for run in plan.config.runs:
        steps += [plan.training(run), evaluation(plan, run), profiling(plan, run)]
    for test in (AbTestPlan(loaded, plan, name) for name in plan.config.abtests):
        steps += test.all_steps() if with_arms else [test.comparison()]
    return steps


def _state(step: Step) -> str:
    try:
        if step.is_current():
            return "up to date"
        reasons = "; ".join(step.reasons())
        if step.artifact.published() is None:
            return reasons
        return f"stale: {reasons}{' (already computed, in the history)' if step.finished() else ''}"
    except InputError as error:  # one missing source should not hide the rest
        return f"blocked: {error}"
