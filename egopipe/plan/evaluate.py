"""What `evaluate` depends on."""

from egopipe.layout import MODEL
from egopipe.plan.artifacts import Recipe
from egopipe.plan.core import Plan
from egopipe.plan.steps import PENDING, Step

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
