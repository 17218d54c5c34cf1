"""Run all checks in one pass over the tables of a source or a store."""

from collections.abc import Collection, Iterable
from typing import Any

from egopipe.actions import ActionSpace
from egopipe.actions.joint_poses import JointPoses
from egopipe.actions.naming import Vector
from egopipe.base import console
from egopipe.base.errors import InputError
from egopipe.config.actions import ActionSettings
from egopipe.config.datasets import DatasetConfig
from egopipe.config.findings import UNUSABLE
from egopipe.data.checks import actions, angles, demonstrations, kinematics, legacy, observations, poses
from egopipe.data.checks.calibration import other_calibrations
from egopipe.data.checks.duplicates import duplicates
from egopipe.data.checks.finding import Finding, stop_texts, unaccepted
from egopipe.data.checks.profile import Profile, profile_of
from egopipe.data.checks.units import other_units
from egopipe.data.sources.edits.slices import shape_of
from egopipe.data.sources.episode import Table
from egopipe.data.split import held_out_of
from egopipe.data.store import Store
from egopipe.data.store.manifest import FACTS_KEY
from egopipe.layout import SIM_SOURCE


class Checker:
    """Collect a profile of each episode, then run the checks on all of them.

    Args:
        settings: The dataset's config.
        left_out: What the reader did not use, which can show what the state's numbers are.
        has_facts: Whether the tables carry what `facts_of` returns. Stores of release 0.1 do not.
    """

    def __init__(
        self, settings: DatasetConfig, left_out: Collection[str] = (), *, has_facts: bool = True
    ) -> None:
        self._settings, self._left_out, self._has_facts = settings, left_out, has_facts
        self._profiles: list[Profile] = []
        self._vectors: dict[str, Vector] = {}
        self._space: ActionSpace | None = None
        self._extrinsics: dict[str, poses.Matrices] = {}
        self._refusals: list[Finding] = []
        self._spreads = actions.Spreads(ActionSettings())

    def add(self, episode: str, table: Table, images: Iterable[str] = ()) -> None:
        """Add an episode, with a hash of each camera's images where that is known.

        All episodes must have the same widths.
        """
        if not self._profiles:
            self._begin(table)
        self._profiles.append(profile_of(episode, table, frozenset(filter(None, images))))
        self._spreads.add(table)
        if table.extrinsics:
            self._extrinsics[episode] = table.extrinsics

    def _begin(self, table: Table) -> None:
        self._vectors = {what: Vector(*shape_of(table, what)) for what in ("state", "action")}
        state, action = self._vectors.values()
        if action.width:
            try:
                self._space = ActionSpace(
                    self._settings.actions, state.width, action.width, state.names, action.names
                )
                self._spreads = actions.Spreads(self._space.settings)
            except InputError as error:  # only a finding: the store is still valid, and `normstats` refuses
                self._refusals.append(Finding(str(error), kind=UNUSABLE))

    def recording_findings(
        self, cameras: Collection[str], has_cameras: bool, is_split: bool = True
    ) -> list[Finding]:
        """Return the findings that do not depend on the action settings."""
        profiles, vectors = self._profiles, self._vectors
        if not profiles:
            return []
        if is_split:  # this raises if `episodes.holdout` names an episode that is not there
            held_out_of([each.id for each in profiles], self._settings)
        # An expert may answer two placements with the same motion, but each seed's episode is its own.
        may_be_copied = not str(self._settings.source).startswith(SIM_SOURCE)
        may_lie_anywhere = self._settings.actions.convention in ("egocentric", "relative_pose")
        return [
            *other_units(profiles, vectors),
            *(() if may_lie_anywhere else other_calibrations(profiles, vectors)),
            *(duplicates(profiles) if may_be_copied else ()),
            *demonstrations.failures(profiles),
            *demonstrations.unclear_attempts(profiles),
            *demonstrations.task_texts(profiles),
            *demonstrations.jumps(profiles),
            *(() if self._settings.trim_idle else demonstrations.idle_starts(profiles)),
            *observations.state_content(
                profiles, vectors["state"], vectors["action"], has_cameras, self._left_out
            ),
            *observations.label_images(cameras),
        ]

    def action_findings(self) -> list[Finding]:
        """Return the findings on the action settings."""
        profiles, vectors, space = self._profiles, self._vectors, self._space
        if space is None:
            return self._refusals
        if space.arms and space.is_of_a_person:
            return [*poses.quaternion_order(space.arms, vectors["state"], vectors["action"])]
        if isinstance(space.convention, JointPoses):
            converter = space.convention.converter
            return [*kinematics.misfits(profiles, self._settings.actions, converter, vectors["action"])]
        extrinsics = self._extrinsics if self._has_facts else None
        if space.arms:
            return [
                *poses.layout(profiles, space.arms, space.settings.convention, vectors["state"]),
                *poses.other_cameras(space.settings, extrinsics, [each.id for each in profiles]),
            ]
        state, action = vectors["state"], vectors["action"]
        conventions = [*poses.better_convention(state, action, profiles[0].fps, extrinsics)]
        # Poses that serve as their own action, and a config that names one column for both, are meant so.
        is_meant = conventions or (self._settings.action and self._settings.action == self._settings.state)
        return [
            *conventions,
            *(() if is_meant else observations.own_actions(profiles, state, action)),
            *actions.pairing(self._settings.actions, space.settings, state, action),
            *actions.widening(self._spreads, space.settings, profiles, vectors),
            *angles.angles(profiles, space.settings, vectors),
            *(() if any(each.kind for each in conventions) else angles.quaternions(profiles, space.settings)),
            *actions.grippers(profiles, space),
        ]


def facts_of(table: Table) -> dict[str, Any]:
    """Return the fields of a table that a stored episode's columns do not hold."""
    keys = ("outcome", "listed_task", "extrinsics")
    facts = {key: value for key in keys if (value := getattr(table, key)) is not None}
    return facts | {key: True for key in ("is_attempt", "may_be_demonstration") if getattr(table, key)}


def examine_store(store: Store, settings: DatasetConfig) -> tuple[list[Finding], list[Finding]]:
    """Check a store. Return the findings on the recordings, and those on the action settings."""
    manifest = store.manifest
    checker = Checker(settings, manifest.about.get("left_out", ()), has_facts=FACTS_KEY in manifest.about)
    for episode in store.episodes:
        names = {"state_names": manifest.state_names, "action_names": manifest.action_names}
        own: dict[str, Any] = names | manifest.facts(episode.id)
        table = Table(len(episode), episode.fps, episode.state, episode.action, episode.tasks, **own)
        shards = (episode.record.files[camera.shard].sha256 for camera in episode.record.cameras.values())
        checker.add(episode.id, table, shards)
    found = checker.recording_findings(store.cameras, bool(store.cameras))
    if settings.state is None:
        found += legacy.overlooked_state(manifest)
    return found, checker.action_findings()


def announce(findings: Iterable[Finding], accept: Collection[str]) -> dict[str, list[Finding]]:
    """Warn of the findings that will stop training, and return them as `unaccepted` does."""
    stops = unaccepted(findings, accept)
    for text in stop_texts(stops):
        console.warn(text)
    return stops
