"""Plan a round's attempts, and the step that reports success by round."""

from dataclasses import replace

from egopipe.base.errors import InputError
from egopipe.base.hashes import FileDigests
from egopipe.config.improve import ImproveSettings, split_round
from egopipe.config.rollout import RolloutSettings
from egopipe.layout import EPISODES, MANIFEST, MODEL
from egopipe.plan.artifacts import Recipe
from egopipe.plan.dag import Dag
from egopipe.plan.steps import Build, Step
from egopipe.stages.convert.step import listing_of
from egopipe.stages.rollout.step import recipe_of_file, require_experts, rollout_recipe, workers_for
from egopipe.stages.train.leaks import start_of
from egopipe.stages.train.rounds import STORE, attempted_dataset, judging_attempts
from egopipe.stages.train.step import THE_MODEL

_VERSION = 1
_SAME_TEST = {"seed", "episodes", "batch", "score"}  # the settings that leave the chance of success alone


def settings_of(dag: Dag, run: str) -> ImproveSettings:
    if (settings := dag.run(run).improve) is None:
        raise InputError(
            f"runs.{run} has no `improve` section. Add one such as `improve: {{env: pusht}}`. To learn from "
            "a robot's attempts, add their folder to a dataset's source, and run `egopipe train`."
        )
    return settings


def attempts(dag: Dag, name: str) -> Step:
    """Return the step in which the model that the round `name` starts from attempts its task."""
    run, improve = dag.run(name), settings_of(dag, name)
    settings, start = improve.last_round(), start_of(dag, str(run.init_from))
    dataset = attempted_dataset(dag, run)
    producer, artifact = dag.producer(start), dag.artifact("attempts", dag.layout.run(name))

    def recipe(digests: FileDigests) -> Recipe:
        if not producer and not dag.input_path(start).is_file():
            raise InputError(f"{start} is no file. Correct runs.{split_round(name)[0]}.init_from.")
        if producer:
            played = rollout_recipe(settings, producer.output_digest(MODEL), digests)
        else:
            played = recipe_of_file(settings, dag.input_path(start), digests)
        own = {"expert": improve.expert, "round": improve.rounds, "rollout version": played.version}
        return replace(played, stage="attempts", version=_VERSION, settings={**played.settings, **own})

    def build(build: Build) -> None:
        with workers_for(settings, dag.threads_of(name)) as workers:
            from egopipe.stages.improve.attempts import make_attempts

            make_attempts(dag, name, build, workers)

    def prepare() -> None:
        if improve.expert:
            require_experts(settings)

    def missing_episodes() -> str | None:
        if not (receipt := step.finished()):
            return None
        store = artifact.history(receipt.recipe) / STORE
        if not (store / MANIFEST).is_file():
            return f"{store / MANIFEST} is missing"
        listed = listing_of(store / MANIFEST, dag.digests.of_file(store / MANIFEST)).episodes
        missing = listed - {f"{EPISODES}/{path.name}" for path in (store / EPISODES).glob("*")}
        return f"{store / min(missing)} is missing" if missing else None

    needs = [dag.step("convert", dataset), *([producer] if producer else [])]
    step = Step(name, artifact, recipe, build, needs, prepare, damage=missing_episodes)
    return step


def by_round(dag: Dag, run: str) -> Step:
    """Return the step that gathers each round's success, and that of the run's model in its `rollout`."""
    improve, test = settings_of(dag, run), dag.run(run).rollout
    rounds, training = judging_attempts(dag, run), dag.step("train", run)
    last = dag.step("rollout", run) if test else training
    differing = _differing_settings(improve.last_round(), test) if test else []

    def recipe(_: FileDigests) -> Recipe:
        inputs = {f"the attempts of round {n}": step.output_digest() for n, step in enumerate(rounds, 1)}
        inputs |= {THE_MODEL: training.output_digest(MODEL), "the last model's result": last.output_digest()}
        return Recipe("improve", _VERSION, {"differing": differing}, inputs)

    def build(build: Build) -> None:
        from egopipe.stages.improve.report import write_rounds

        attempted, tested = [step.result() for step in rounds], last.result() if test else None
        write_rounds(*build.outputs, run=run, attempts=attempted, tested=tested, differing=differing)

    # The last step comes first, as it checks the data and the test before any round is played.
    return Step(run, dag.artifact("improve", dag.layout.run(run)), recipe, build, [last, *rounds])


def _differing_settings(attempted: RolloutSettings, tested: RolloutSettings) -> list[str]:
    """Return the settings that make the attempts another test than `rollout`."""
    ours, theirs = attempted.for_recipe(), tested.for_recipe()
    return sorted(key for key in {*ours, *theirs} - _SAME_TEST if ours.get(key) != theirs.get(key))
