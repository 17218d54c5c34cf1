"""Play a round's attempts, and write them straight into a store.

Two observations are kept for each chunk that the policy plays, and all those of a takeover. The others would
cost several times the rendering and the disk, and show almost the same.
"""

import shutil
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from egopipe.base.errors import InputError
from egopipe.base.files import PARTIAL_NAME, write_json
from egopipe.config.datasets import ImageSettings
from egopipe.config.rollout import RolloutSettings
from egopipe.data.sources.episode import Footage
from egopipe.data.store.manifest import FACTS_KEY, EpisodeRecord, Manifest, write_manifest
from egopipe.data.store.reading import STARTS_KEY
from egopipe.data.store.writing import EpisodeWriter, committed_record, episode_path
from egopipe.layout import EPISODES, MANIFEST
from egopipe.plan.dag import Dag
from egopipe.plan.steps import Build
from egopipe.policy import Policy
from egopipe.policy.model_file import read_model_file
from egopipe.policy.observations import CheckedObservation
from egopipe.sim.simulator import Start
from egopipe.sim.wiring import Wiring
from egopipe.sim.workers import Worker
from egopipe.stages.convert.encoding import choose_target, encode
from egopipe.stages.rollout.attempts import Attempt, Recorder
from egopipe.stages.rollout.episodes import steps_read
from egopipe.stages.rollout.intervals import rate_interval
from egopipe.stages.rollout.run import play_model
from egopipe.stages.train.experience import refuse_a_wrong_start
from egopipe.stages.train.leaks import start_of
from egopipe.stages.train.rounds import STORE

FORMAT_VERSION = 1
_OUTCOME = "attempt"  # among an episode's findings


def make_attempts(dag: Dag, name: str, build: Build, workers: Sequence[Worker]) -> None:
    """Play the attempts that `build.work` lacks, and write attempts.json."""
    run, folder = dag.run(name), build.work / STORE
    assert run.improve
    improve = run.improve
    for unfinished in (path for path in folder.glob(f"{EPISODES}/*") if PARTIAL_NAME.fullmatch(path.name)):
        shutil.rmtree(unfinished)
    recorder: StoreRecorder | None = None

    def recording(policy: Policy, _: RolloutSettings, wiring: Wiring) -> "nullcontext[Recorder]":
        nonlocal recorder
        recorder = StoreRecorder(policy, wiring, improve.expert, folder, f"round {improve.rounds}")
        return nullcontext(recorder)

    model = dag.input_path(start_of(dag, str(run.init_from)))
    refuse_a_wrong_start(dag, name, model, read_model_file(model))
    rollout = play_model(name, model, improve.last_round(), run.train.device, workers, recording)
    assert recorder and recorder.manifest
    episodes = [record.findings[_OUTCOME] for record in recorder.manifest.episodes]
    if all(each["success"] is None for each in episodes):
        raise InputError(
            f"{improve.env} never said whether an attempt succeeded, so all would count as failures. Name "
            "the key of its `info` that says so in improve.success."
        )
    unaided = sum(bool(each["success"]) and not each["takeover"] for each in episodes)
    result = {
        "format_version": FORMAT_VERSION,
        "round": improve.rounds,
        "env": improve.env,
        "expert": improve.expert,
        "success_rate": unaided / len(episodes),
        "success_interval": rate_interval(unaided, len(episodes)),
        "takeovers": sum(each["takeover"] for each in episodes),
        "generated_data": rollout.policy.robot.generated,
        "content": [recorder.manifest.tables_fingerprint, recorder.manifest.frames_fingerprint],
        "episodes": episodes,
    }
    write_json(build.outputs[0], result)


class StoreRecorder(Recorder):
    """Commits each attempt as it ends, so a round that is killed plays only the others again."""

    def __init__(self, policy: Policy, wiring: Wiring, expert: bool, folder: Path, prefix: str) -> None:
        super().__init__(policy, wiring, expert)
        self._folder, self._prefix = folder, prefix
        self.manifest: Manifest | None = None

    def steps_kept(self, execute: int) -> list[bool]:
        return steps_read([at + half for at in self.policy.history for half in (0, execute // 2)], execute)

    def has(self, start: Start) -> bool:
        return self._record(start) is not None

    def begin(self, start: Start) -> Attempt:
        return _SparseAttempt(self, start)

    def save(self, starts: Sequence[Start]) -> None:
        records = [record for start in starts if (record := self._record(start))]
        facts = {
            each.id: {
                "is_attempt": True,
                "outcome": "succeeded" if each.findings[_OUTCOME]["success"] else "failed",
            }
            for each in records
        }
        self.manifest = Manifest(generated=True, about={FACTS_KEY: facts}, episodes=tuple(records))
        write_manifest(self._folder / MANIFEST, self.manifest)

    def commit(self, attempt: "_SparseAttempt", success: bool | None) -> None:
        robot, seen = self.policy.robot, attempt.seen
        stride = robot.actions.frames_per_tick  # the dataset counts in frames, and the simulator in ticks
        stretched = partial(np.repeat, repeats=stride, axis=0)
        is_seen = np.array([each is not None for each in seen])
        history = np.maximum(0, np.arange(len(seen))[:, None] + self.policy.history)
        starts = np.flatnonzero(is_seen[history].all(axis=1)) * stride
        states = np.stack([each.state for each in seen if each])[np.cumsum(is_seen) - 1]
        outcome: dict[str, Any] = attempt.start._asdict() | {"steps": len(seen), "success": success}
        outcome["takeover"] = any(attempt.interventions)
        episode = self._id(attempt.start)
        with EpisodeWriter(self._folder, self._path(attempt.start), len(seen) * stride) as writer:
            for camera in self.policy.cameras:
                height, width = robot.cameras[camera]
                target = choose_target(
                    Footage(height, width, "rendered", True, ""), ImageSettings(size=None), camera
                )
                frames: list[bytes | None] = [None] * (len(seen) * stride)
                frames[::stride] = [
                    encode(each.frames[camera], target, episode).data if each else None for each in seen
                ]
                writer.add_camera(camera, frames, height, width, target.codec)
            writer.commit(
                episode,
                robot.fps,
                stretched(states) if states.size else None,
                stretched(np.concatenate(attempt.actions)),
                tasks=[attempt.prompt] if attempt.prompt else [],
                findings={_OUTCOME: outcome, STARTS_KEY: {"frames": starts.tolist()}},
                marks={
                    "intervention": stretched(attempt.interventions),
                    "success": stretched(attempt.successes),
                },
            )

    def _id(self, start: Start) -> str:
        return f"{self._prefix}/{start.task}/{start.seed}"

    def _path(self, start: Start) -> str:
        return episode_path(start.task, str(start.seed))

    def _record(self, start: Start) -> EpisodeRecord | None:
        return committed_record(self._folder, self._path(start))


class _SparseAttempt(Attempt):
    def __init__(self, recorder: StoreRecorder, start: Start) -> None:
        super().__init__(recorder, start)
        self._store = recorder
        self.seen: list[CheckedObservation | None] = []

    def keep(self, seen: CheckedObservation | None) -> None:
        self.seen.append(seen)

    def finish(self, success: bool | None) -> None:
        self._store.commit(self, success)
