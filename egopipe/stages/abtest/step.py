"""The steps of an A/B test: a trial for each arm and seed, the measurements, and the comparison."""

import math
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any

from egopipe.base import console
from egopipe.base.errors import EgopipeError, InputError
from egopipe.base.files import read_json, write_json
from egopipe.base.gpus import CLAIM_VARIABLE, visible_gpus
from egopipe.base.hashes import FileDigests
from egopipe.base.machine import usable_cores
from egopipe.base.processes import run_egopipe
from egopipe.config.runs import RunConfig
from egopipe.layout import METRICS, MODEL
from egopipe.plan.artifacts import Recipe
from egopipe.plan.steps import FORCE_VARIABLE, Build, Step, ensure, ensure_needs
from egopipe.stages.abtest.arms import ARMS, abtest_entry, resolve_arms
from egopipe.stages.evaluate.step import require_held_out_episodes
from egopipe.stages.rollout import step as rollout
from egopipe.stages.train.step import training_recipe
from egopipe.training.metrics import read_metrics

if TYPE_CHECKING:
    from egopipe.stages.dag import Dag

TRIAL, MEASUREMENTS, RESULT, SEEDS_TABLE = "trial.json", "measurements.json", "result.json", "seeds.csv"
TRIAL_FORMAT_VERSION = 1
_VERSIONS = {"trial": 1, "measure": 1, "abtest": 1}


def abtest(dag: "Dag", name: str, *, check: bool = False, force: bool = False) -> None:
    """`egopipe abtest`. With `force`, the trials and the measurements are repeated as well."""
    from egopipe.stages.abtest.report import print_comparison

    step = dag.step("abtest", name)
    for part in (step, *step.needs) if force else ():
        part.forced = True
    ensure(step)
    result = read_json(step.output(RESULT), "Run the command again.")
    print_comparison(result)
    result_file, page, _ = step.artifact.paths
    print(f"{result_file} and {page} are ready.")
    if check and result["regressions"]:
        raise EgopipeError(f"{name} found a regression: {'; '.join(result['regressions'])}.")


class AbTest:
    """One entry under `abtests`. Each of its trials is a run of its own in the DAG."""

    def __init__(self, dag: "Dag", name: str) -> None:
        self.dag, self.name = dag, name
        self.settings = abtest_entry(dag.config, name)
        self.arms = resolve_arms(dag.loaded, name)
        first_seed = self.arms.runs["a"].train.seed
        self.seeds = range(first_seed, first_seed + self.settings.seeds)
        self.trials = [(arm, seed) for seed in self.seeds for arm in ARMS]
        self.folder = dag.layout.root / "abtests" / name
        self._checked = False
        for arm, seed in self.trials:
            dag.add_run(self.run_name(arm, seed), self._seeded(arm, seed), self.trial_threads(dag.threads))

    def _seeded(self, arm: str, seed: int) -> RunConfig:
        """Each seed's episodes follow those of the seed before it, so that no two seeds share a start."""
        run = self.arms.runs[arm]
        sections: dict[str, Any] = {"train": run.train.model_copy(update={"seed": seed})}
        if run.rollout:
            first = run.rollout.seed + self.seeds.index(seed) * run.rollout.episodes
            sections["rollout"] = run.rollout.model_copy(update={"seed": first})
        return run.model_copy(update=sections)

    @classmethod
    def of(cls, dag: "Dag", name: str) -> "AbTest":
        if name not in dag.abtests:
            dag.abtests[name] = cls(dag, name)
        return dag.abtests[name]

    def run_name(self, arm: str, seed: int | None = None) -> str:
        """The name of a trial's run. Without a seed, it is the arm's first."""
        seed = self.seeds[0] if seed is None else seed
        if arm not in ARMS or seed not in self.seeds:
            raise InputError(
                f"The test {self.name} has no arm {arm} with seed {seed}. It has arms a and b, and seeds "
                f"{self.seeds[0]} to {self.seeds[-1]}. For more, raise abtests.{self.name}.seeds."
            )
        return f"abtests/{self.name}/{arm}/seed-{seed}"

    def training(self, arm: str, seed: int | None = None) -> Step:
        return self.dag.step("train", self.run_name(arm, seed))

    def trial(self, arm: str, seed: int) -> Step:
        return self.dag.step("trial", self.run_name(arm, seed))

    @property
    def rollouts_file(self) -> Path | None:
        return Path(self.settings.rollouts).expanduser() if self.settings.rollouts else None

    @property
    def differences(self) -> dict[str, list[Any]]:
        return {key: list(values) for key, values in self.arms.differences.items()}

    @property
    def uses_gpu(self) -> bool:
        return any(run.train.device != "cpu" for run in self.arms.runs.values()) and bool(visible_gpus())

    def trials_at_once(self, cores: int | None = None) -> int:
        """One trial runs for each GPU, or without any, one for each core."""
        cores = min(cores or usable_cores(), usable_cores())
        return min(cores, len(visible_gpus())) if self.uses_gpu else cores

    def trial_threads(self, cores: int | None) -> int:
        """A trial on a CPU has one thread, so that it gives the same numbers on any number of cores."""
        return (cores or usable_cores()) if self.uses_gpu else 1

    def needs(self) -> list[Step]:
        """What either arm trains from. Each trial needs both, so that `check` precedes any training."""
        return list(dict.fromkeys(step for arm in ARMS for step in self.training(arm).needs))

    def check(self) -> None:
        """Refuse arms that could not be compared once they are trained."""
        if self._checked:
            return
        for arm in ARMS:
            if not self.settings.metric:
                require_held_out_episodes(self.dag, self.arms.runs[arm])
            elif not all(self.trial(arm, seed).finished() for seed in self.seeds):
                rollout.check_before_training(self.dag, self.run_name(arm))
            ensure_needs(self.training(arm))
        if "datasets" in self.arms.differences and not self.settings.metric:
            from egopipe.stages.abtest.action_error import shared_episodes
            from egopipe.stages.train.run import training_sets

            shared_episodes(*(training_sets(self.dag, self.run_name(arm)) for arm in ARMS))
        self._checked = True


def training_in(dag: "Dag", folder: Path) -> Step | None:
    """The training of the trial that works in a folder, if the config has such a trial."""
    name, arm, seed = ("", "", "", *folder.parts)[-3:]
    if name in dag.config.abtests and folder == dag.layout.root.resolve() / "abtests" / name / arm / seed:
        test = AbTest.of(dag, name)
        for own_arm, own_seed in test.trials:
            if (arm, seed) == (own_arm, f"seed-{own_seed}"):
                return test.training(arm, own_seed)
    return None


def trial(dag: "Dag", name: str) -> Step:
    """A training, any rollout of it, and their outcome. Unlike those, this also finishes by diverging."""
    _, test_name, arm, seed = name.split("/")
    test = AbTest.of(dag, test_name)
    training = test.training(arm, int(seed.removeprefix("seed-")))
    played = dag.step("rollout", name) if test.settings.metric else None

    def recipe(digests: FileDigests) -> Recipe:
        trained = training.make_recipe(digests)
        settings, inputs = {**trained.settings, "trainer": trained.version}, dict(trained.inputs)
        if played:
            rolled = played.make_recipe(digests)
            settings |= {**rolled.settings, "simulator": rolled.version}
            inputs |= {what: digest for what, digest in rolled.inputs.items() if what != rollout.THE_MODEL}
        return _recipe("trial", settings, inputs)

    def build(build: Build) -> None:
        training.forced = build.forced
        outcome = _outcome(training, f"{test.name}: arm {arm} with {seed.replace('-', ' ')}")
        if played:
            played.forced = build.forced
            outcome["episodes"] = _episodes(played) if outcome["model_sha256"] else None
        build.inputs_read()
        write_json(build.work / TRIAL, {"format_version": TRIAL_FORMAT_VERSION, **outcome})

    return Step(
        name, dag.artifact("trial", training.artifact.folder), recipe, build, test.needs(), test.check
    )


def measurement(dag: "Dag", name: str) -> Step:
    """Step times, numerics and augmentation, none of which depends on the number of seeds."""
    test = AbTest.of(dag, name)

    def recipe(digests: FileDigests) -> Recipe:
        # The differences hold what training's own recipe leaves out, such as threads.
        settings: dict[str, Any] = {"differences": test.differences}
        inputs: dict[str, str] = {}
        for arm, run in test.arms.runs.items():
            trained = training_recipe(dag, run, digests)
            settings[arm] = trained.settings
            inputs |= {f"{what} (arm {arm})": digest for what, digest in trained.inputs.items()}
        return _recipe("measure", settings, inputs)

    def build(build: Build) -> None:
        from egopipe.stages.abtest.measure import measure

        measure(test, build)

    return Step(name, dag.artifact("measure", test.folder), recipe, build, test.needs(), test.check)


def comparison(dag: "Dag", name: str) -> Step:
    test, measured = AbTest.of(dag, name), dag.step("measure", name)
    trials = {f"arm {arm}, seed {seed}": test.trial(arm, seed) for arm, seed in test.trials}

    def recipe(digests: FileDigests) -> Recipe:
        settings = test.settings.model_dump(
            mode="json", include={"run", "metric", "margin", "max_step_ratio"}
        )
        settings |= {"seeds": len(test.seeds), "differences": test.differences}
        if test.arms.loss_changers and not test.settings.metric:
            settings["evaluate"] = test.arms.runs["a"].evaluate.model_dump(mode="json")
        inputs = {what: step.output_digest(TRIAL) for what, step in trials.items()}
        inputs["the measurements"] = measured.output_digest(MEASUREMENTS)
        if test.rollouts_file:
            inputs["the rollouts"] = digests.of_tree(test.rollouts_file)
        return _recipe("abtest", settings, inputs)

    def build(build: Build) -> None:
        from egopipe.stages.abtest.run import compare

        compare(test, build)

    def prepare() -> None:
        if test.rollouts_file:
            from egopipe.stages.abtest.rollouts import read_rollouts

            read_rollouts(test.rollouts_file)  # a mistake in it should not show only after the training
        test.check()
        _train_side_by_side(test)

    return Step(
        name, dag.artifact("abtest", test.folder), recipe, build, [*trials.values(), measured], prepare
    )


def _train_side_by_side(test: AbTest) -> None:
    """Run the unfinished trials in child processes, if the machine holds more than one at a time."""
    dag = test.dag
    waiting = [each for each in test.trials if test.trial(*each).forced or not test.trial(*each).finished()]
    at_once = min(test.trials_at_once(dag.threads), len(waiting))
    if at_once < 2:
        return
    console.notice(f"abtest {test.name}: {len(waiting)} trainings to run, {at_once} at a time.")
    dag.digests.save()
    threads = test.trial_threads((dag.threads or usable_cores()) // at_once)
    command = ["abtest", f"--name={test.name}", f"--threads={threads}", f"--config={dag.loaded.snapshot()}"]
    environment = {"OMP_NUM_THREADS": str(threads), CLAIM_VARIABLE: str(int(test.uses_gpu))}
    failed = threading.Event()

    def run(arm: str, seed: int) -> None:
        if failed.is_set():
            return
        step = test.trial(arm, seed)
        failure = f"Arm {arm} with seed {seed} did not finish. The same command resumes the test."
        forced = {FORCE_VARIABLE: step.label if step.forced else ""}
        try:
            run_egopipe([*command, f"--arm={arm}", f"--seed={seed}"], failure, **environment, **forced)
        except EgopipeError:
            failed.set()
            raise
        step.forced = False

    with ThreadPoolExecutor(at_once) as pool:
        list(pool.map(run, *zip(*waiting, strict=True)))


def _outcome(training: Step, who: str) -> dict[str, Any]:
    try:
        model, diverged_at = ensure(training).outputs[MODEL], None
        metrics = read_metrics(training.output(METRICS))
    except EgopipeError:
        unfinished = training.artifact.work_folder(training.recipe) / METRICS
        metrics = read_metrics(unfinished) if unfinished.exists() else {}
        steps = [step for column in metrics.values() for step, x in column.items() if not math.isfinite(x)]
        if not steps:
            raise
        model, diverged_at = None, min(steps)
        console.warn(f"{who} diverged at step {diverged_at}.")
    return {
        "heldout_loss": [
            [step, loss] for step, loss in metrics["heldout_loss"].items() if math.isfinite(loss)
        ],
        "diverged_at_step": diverged_at,
        "model_sha256": model,
    }


def _episodes(played: Step) -> list[dict[str, Any]] | None:
    try:
        ensure(played)
    except rollout.NotFinite as error:
        console.warn(f"{played.label}: {error}")
        return None
    return read_json(played.output(rollout.ROLLOUT_JSON), "Run the command again.")["episodes"]


def _recipe(stage: str, settings: dict[str, Any], inputs: dict[str, str]) -> Recipe:
    return Recipe(stage, _VERSIONS[stage], settings, inputs)
