"""What an evaluation depends on. torch is imported only if there is something to compute."""

from typing import TYPE_CHECKING

from egopipe.base.errors import InputError
from egopipe.base.files import read_json
from egopipe.base.hashes import FileDigests
from egopipe.config.runs import RunConfig
from egopipe.data.split import held_out_ids
from egopipe.layout import MODEL
from egopipe.plan.artifacts import Recipe
from egopipe.plan.steps import Build, Step, ensure
from egopipe.stages.convert.step import ensure_store
from egopipe.stages.train.step import require_actions

if TYPE_CHECKING:
    from egopipe.stages.dag import Dag

EVAL_JSON, EVAL_PAGE = "eval.json", "eval.html"
_VERSION = 1


def evaluate(dag: "Dag", run: str) -> None:
    from egopipe.stages.evaluate.report import print_evaluation

    ensure(step := dag.step("evaluate", run))
    print_evaluation(read_json(step.output(EVAL_JSON), "Run the command again."))
    result, page = step.artifact.paths
    print(f"{result} and {page} are ready.")


def evaluation(dag: "Dag", run: str) -> Step:
    training, settings = dag.step("train", run), dag.run(run)

    def recipe(_: FileDigests) -> Recipe:
        own = {"evaluate": settings.evaluate.model_dump(mode="json")}
        return Recipe("evaluate", _VERSION, own, {"the model": training.output_digest(MODEL)})

    def build(build: Build) -> None:
        from egopipe.stages.evaluate.run import run_evaluation

        run_evaluation(dag, run, build)

    artifact = dag.artifact("evaluate", dag.layout.run(run))
    return Step(run, artifact, recipe, build, [training], lambda: require_held_out_episodes(dag, settings))


def require_held_out_episodes(dag: "Dag", run: RunConfig) -> None:
    """Fail before training, not after it, if none of the run's datasets has anything to be judged on."""
    require_actions(dag, run)
    causes = []
    for name in run.shares:
        ids = [episode.id for episode in ensure_store(dag, name).episodes]
        if held_out_ids(ids, dag.config.dataset(name).holdout):
            return
        causes.append(
            f"{name} has a single episode: record another"
            if len(ids) == 1
            else f"datasets.{name}.holdout is 0: set it to a share such as 0.1"
        )
    raise InputError(
        f"No episode is held out, so there is nothing to judge a policy on. {'; '.join(causes)}."
    )
