"""Running a model file in its simulator, and writing `rollout.json` and `rollout.html`."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path

from egopipe.base import console
from egopipe.base.errors import InputError
from egopipe.base.files import write_json
from egopipe.base.machine import provenance
from egopipe.config.improve import shared_seeds
from egopipe.config.rollout import RolloutSettings
from egopipe.plan.steps import Build
from egopipe.policy import Policy
from egopipe.policy.guards.observation import checked_state
from egopipe.policy.inference import policy_of
from egopipe.policy.model_file import TrainedModel, identity, open_model
from egopipe.sim.registry import as_trained, suite_of
from egopipe.sim.simulator import Outcome, Start, Video
from egopipe.sim.suite import RENDER
from egopipe.sim.wiring import EnvSpec, PolicySpec, Wiring, wire
from egopipe.sim.workers import Worker
from egopipe.stages.rollout.attempts import Recorder
from egopipe.stages.rollout.episodes import Played, jumps, on_each_worker, play
from egopipe.stages.rollout.joints import require_one_order
from egopipe.stages.rollout.metrics import metrics
from egopipe.stages.rollout.prompts import Prompts
from egopipe.stages.rollout.report import conclusion, write_rollout_report
from egopipe.stages.train.origin import seeds_used, sources_of
from egopipe.stages.train.step import THE_MODEL

ROLLOUT_FORMAT_VERSION = 1

Recording = Callable[[Policy, RolloutSettings, Wiring], AbstractContextManager[Recorder]]


@dataclass(frozen=True)
class Rollout:
    """The episodes that a model played, and what they were played with."""

    trained: TrainedModel
    policy: Policy
    settings: RolloutSettings  # with what the model file added
    env: EnvSpec
    wiring: Wiring
    played: Sequence[Played]


def play_model(
    name: str,
    model: Path,
    settings: RolloutSettings,
    device: str,
    workers: Sequence[Worker],
    recording: Recording | None = None,
    is_test: bool = False,
) -> Rollout:
    """Check that a model fits its simulator, and play every episode, on workers that have just started.

    With `is_test`, the seeds that the model has learned from, or was chosen on, are refused.
    """
    env, *_ = [worker.receive() for worker in workers]
    trained = open_model(model, dataset=settings.robot)
    if is_test:
        _refuse_attempted_seeds(trained, settings)
    policy = policy_of(trained, device, settings.seed)
    if (completed := as_trained(settings, sources_of(trained.content, trained.robot.name))) != settings:
        settings = completed
        env, *_ = on_each_worker(
            workers, lambda worker, own: worker.call("configure", own), [settings] * len(workers)
        )
    if not trained.content.settings.model.capabilities.fixed_shapes:
        settings = settings.model_copy(update={"batch": 1})
    wiring = wire(policy_spec(policy), env, settings)
    require_one_order(policy_spec(policy), env, wiring, settings)
    _check_first_state(policy, env, wiring, settings)
    prompts = Prompts(settings, policy.robot.tasks, needed=policy.default_prompt is None)
    known = sorted({task for robot in trained.content.robots for task in robot.tasks})
    for prompt in prompts.fixed.values():  # now, and not when that task's turn comes
        trained.content.settings.model.check_prompt(prompt, known)
    if env.fps is None:
        console.warn(
            f"{settings.env} states no rate, so it is assumed to take the recordings' {wiring.fps:g} steps a "
            "second. State it in rollout.fps."
        )

    scores: list[float] = []
    episodes = settings.episodes * len(suite_of(settings).tasks)
    with (
        recording(policy, settings, wiring) if recording else nullcontext() as recorder,
        console.progress(f"rollout {name}", episodes, "episodes") as advance,
    ):

        def when_over(outcome: Outcome) -> None:
            scores.append(outcome.score)
            advance(detail=f"score {statistics.fmean(scores):.3f}")

        played = play(policy, workers, wiring, settings, when_over, recorder)
    return Rollout(trained, policy, settings, env, wiring, played)


def _check_first_state(policy: Policy, env: EnvSpec, wiring: Wiring, settings: RolloutSettings) -> None:
    """Refuse an environment whose first state would stop a robot's client. Its score would mean nothing."""
    robot, guard = policy.robot, policy.guard
    if not wiring.state or not env.first_vectors.keys() >= set(wiring.state):
        return
    state = checked_state([each for key in wiring.state for each in env.first_vectors[key]], guard.expected)
    for warning in guard.state_warnings(state) or guard.start_warnings(state):
        if settings.on_warning == "stop":
            raise InputError(
                f"A policy for {robot.name} cannot act in {settings.env}. {warning} rollout.state orders the "
                "observation's keys. If it is meant to start there, set rollout.on_warning to log."
            )
        console.warn(warning)


def _refuse_attempted_seeds(trained: TrainedModel, settings: RolloutSettings) -> None:
    tested = range(settings.seed, settings.seed + settings.episodes)
    for used in seeds_used(trained.content, settings.env):
        if shared_seeds(tested, used):
            raise InputError(
                f"{trained.file} was trained or chosen by its attempts on the seeds {used[0]} to {used[-1]} "
                f"of {settings.env}, so those are no test of it. Choose others with --seed or rollout.seed."
            )


def write_result(build: Build, name: str, rollout: Rollout, workers: Sequence[Worker]) -> None:
    policy, settings, env, wiring = rollout.policy, rollout.settings, rollout.env, rollout.wiring
    played = rollout.played
    execute = settings.interval(policy.robot.actions.ticks)
    used = {
        "execute": execute,
        "state": wiring.state,
        "cameras": wiring.cameras,
        "max_steps": wiring.max_steps,
        "fps": wiring.fps,
    }
    shown = _episodes_to_show(played)
    result = {
        "format_version": ROLLOUT_FORMAT_VERSION,
        "name": name,
        "env": settings.env,
        **metrics(played, env, settings),
        "jump": jumps(played, execute, settings.delay),
        "shown": {label: each.outcome.seed for label, each in shown.items()},
        "settings": settings.model_dump(mode="json") | used | {"score": env.score},
        "generated_data": policy.robot.generated,
        "provenance": provenance(["torch", "numpy"])
        | {
            "simulator": dict(env.packages),
            "fingerprint": build.fingerprint,
            **identity(rollout.trained.content.provenance, build.recipe.inputs[THE_MODEL]),
            "device": str(policy.device),
        },
    }
    result["summary"] = conclusion(result)
    videos = _videos(shown, workers, env, wiring)
    result_file, page = build.outputs
    write_rollout_report(page, result, videos)
    write_json(result_file, result)


def policy_spec(policy: Policy) -> PolicySpec:
    robot = policy.robot
    return PolicySpec(
        dataset=robot.name,
        cameras={camera: robot.cameras[camera] for camera in policy.cameras},
        state_dim=robot.state_dim,
        action_dim=robot.action_dim,
        fps=robot.rate,
        actions=robot.actions,
        needs_prompt=policy.default_prompt is None,
        max_delay=policy.max_delay,
        intake=robot.intake or {},
        state_names=robot.state_names,
        action_names=robot.action_names,
    )


def _episodes_to_show(played: Sequence[Played]) -> dict[str, Played]:
    """Choose the best, typical and worst episode of one task, or a typical failure of each of several."""
    ranked = sorted(played, key=lambda each: (each.outcome.score, -each.outcome.steps))
    failures: dict[str, list[Played]] = {each.task: [] for each in played}
    if len(failures) == 1:
        return {"best": ranked[-1], "typical": ranked[len(ranked) // 2], "worst": ranked[0]}
    for each in ranked:
        if not each.outcome.success:
            failures[each.task].append(each)
    return {task: own[len(own) // 2] for task, own in failures.items() if own}


def _videos(
    shown: Mapping[str, Played], workers: Sequence[Worker], env: EnvSpec, wiring: Wiring
) -> dict[str, Video]:
    """Replay the episodes, and return their videos by label. An environment without images gives none."""
    key = RENDER if env.renders else next(iter(wiring.cameras.values()), env.main_camera)
    if key is None:
        return {}
    distinct = {each.start: each for each in shown.values()}
    longest_first = iter(sorted(distinct.values(), key=lambda each: -len(each.actions)))
    videos: dict[Start, Video] = {}

    def record(worker: Worker, _: None) -> None:
        for each in longest_first:
            videos[each.start] = worker.call("video", each.start, each.actions, key, wiring.fps)

    try:
        on_each_worker(workers, record, [None] * len(workers))
    except InputError as error:  # the metrics of a policy that reads no image are still worth having
        console.warn(f"The page plays no episodes. {error}")
        return {}
    return {label: videos[each.start] for label, each in shown.items()}
