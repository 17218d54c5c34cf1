"""What `profile` depends on: all that training does, but no trained model."""

from egopipe.plan.artifacts import Recipe
from egopipe.plan.core import Plan
from egopipe.plan.steps import Step

PROFILE_JSON, PROFILE_PAGE, TRACE = "profile.json", "profile.html", "profile.trace.json.gz"
_VERSION = 1


def profiling(plan: Plan, run: str) -> Step:
    training, settings = plan.training(run), plan.config.run(run)

    def recipe() -> Recipe:
        # These change no model, but they do change its speed.
        speed = settings.model_dump(
            mode="json",
            include={"profile": True, "train": {"device", "threads"}, "model": set(settings.model.NEUTRAL)},
        )
        merged = {key: {**training.recipe.settings.get(key, {}), **values} for key, values in speed.items()}
        return Recipe("profile", _VERSION, {**training.recipe.settings, **merged}, training.recipe.inputs)

    outputs = (PROFILE_JSON, PROFILE_PAGE, TRACE)
    return plan.step("profile", run, plan.layout.run(run), outputs, recipe, list(training.needs))
