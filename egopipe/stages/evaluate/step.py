"""What `evaluate` depends on."""

from pathlib import Path

from egopipe.base.errors import InputError
from egopipe.base.files import read_json
from egopipe.config.loading import LoadedConfig
from egopipe.data.split import held_out_ids
from egopipe.layout import MODEL
from egopipe.plan.artifacts import Recipe
from egopipe.plan.steps import PENDING, Step
from egopipe.stages.convert.run import converted_store
from egopipe.stages.evaluate.report import print_evaluation
from egopipe.stages.project import Plan
from egopipe.stages.train.step import ensure_inputs, train

EVAL_JSON, EVAL_PAGE = "eval.json", "eval.html"
_VERSION = 1


def output_digest(step: Step, output: str) -> str:
    """The content of a step's output, for the recipe of a step that reads it."""
    receipt = step.finished()
    return receipt.outputs[output] if receipt else PENDING


def evaluation(plan: Plan, run: str) -> Step:
    training = plan.training(run)

    def recipe() -> Recipe:
        settings = {"evaluate": plan.config.run(run).evaluate.model_dump(mode="json")}
        return Recipe("evaluate", _VERSION, settings, {"the model": output_digest(training, MODEL)})

    return plan.step("evaluate", run, plan.layout.run(run), (EVAL_JSON, EVAL_PAGE), recipe, [training])


def evaluate(loaded: LoadedConfig, run: str, *, threads: int | None = None) -> None:
    with Plan(loaded.config, loaded.layout) as plan:
        ensure_inputs(loaded, plan, run, threads)
        require_held_out_episodes(plan, run)
        if not plan.training(run).is_current():
            train(loaded, run, threads=threads)

        def build(work: Path) -> None:
            from egopipe.stages.evaluate.run import run_evaluation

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
