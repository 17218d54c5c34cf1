"""`egopipe evaluate`. torch is imported only if there is something to compute."""

from pathlib import Path

from egopipe.config.loading import LoadedConfig
from egopipe.errors import InputError
from egopipe.files import read_json
from egopipe.plan import Plan
from egopipe.plan.evaluate import evaluation
from egopipe.report.evaluation_text import print_evaluation
from egopipe.split import held_out_ids
from egopipe.stages.convert import converted_store
from egopipe.stages.inputs import ensure_inputs
from egopipe.stages.train import train


def evaluate(loaded: LoadedConfig, run: str, *, threads: int | None = None) -> None:
    with Plan(loaded.config, loaded.layout) as plan:
        ensure_inputs(loaded, plan, run, threads)
        require_held_out_episodes(plan, run)
        if not plan.training(run).is_current():
            train(loaded, run, threads=threads)

        def build(work: Path) -> None:
            from egopipe.stages.evaluate_job import run_evaluation

            run_evaluation(plan, run, threads, work)

        step = evaluation(plan, run)
        step.ensure(build)
    result, page = step.artifact.paths
    print_evaluation(read_json(result, "Run the command again."))
    print(f"{result} and {page} are ready.")


def require_held_out_episodes(plan: Plan, run: str) -> None:
    """Fail before training, not after it, if none of the run's datasets has anything to be judged on."""
    causes = []
    for name in plan.config.run(run).shares:
        ids = [episode.id for episode in converted_store(plan, name).episodes]
        if held_out_ids(ids, plan.config.dataset(name).holdout):
            return
        causes.append(
            f"{name} has a single episode: record another"
            if len(ids) == 1
            else f"datasets.{name}.holdout is 0: set it to a share such as 0.1"
        )
    raise InputError(
        f"No episode is held out, so there is nothing to judge a policy on. {'; '.join(causes)}."
    )
