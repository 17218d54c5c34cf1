"""Checks a whole source without decoding its frames, so that all its faults are reported at once."""

import hashlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

import numpy as np

from egopipe.base import console
from egopipe.base.errors import InputError
from egopipe.base.files import natural_key
from egopipe.base.hashes import FileDigests, fingerprint
from egopipe.base.text import some
from egopipe.base.threads import in_parallel
from egopipe.data.checks.examine import facts_of
from egopipe.data.episode_ids import as_ranges
from egopipe.data.intrinsics import Intrinsics
from egopipe.data.marks import failed_among, takeovers
from egopipe.data.sources import limits
from egopipe.data.sources.episode import Episode, FileTimes, Footage, Source, Table
from egopipe.data.sources.opening import checked_table

_FAULTS_SHOWN = 200


@dataclass(frozen=True)
class Fault:
    episode: str
    message: str


@dataclass(frozen=True)
class ValueRange:
    """The range of each dimension of a state or an action."""

    names: tuple[str, ...] | None
    low: np.ndarray
    high: np.ndarray


@dataclass(frozen=True)
class Surveyed:
    """The summary of a valid episode. It keeps no rows, so that the survey of any source fits in memory."""

    episode: Episode
    length: int
    trimmed: int
    fps: float
    tasks: tuple[str, ...]
    state: ValueRange | None
    action: ValueRange | None
    table_digest: str
    marks_digest: str | None
    mark_names: tuple[str, ...]
    takeovers: Sequence[range]
    footage: Mapping[str, Footage]
    warnings: tuple[str, ...]
    file_times: FileTimes
    facts: Mapping[str, Any]
    skews: Mapping[str, float]
    intrinsics: Mapping[str, Intrinsics]

    @property
    def widths(self) -> tuple[int, ...]:
        return tuple(len(extent.low) if extent else 0 for extent in (self.state, self.action))


def survey(source: Source, digests: FileDigests, threads: int) -> tuple[list[Surveyed], list[Fault]]:
    """Checks all episodes in parallel. Returns the valid ones, and the faults of the others."""
    with console.progress("Checking", len(source.episodes), "episodes") as advance:

        def examine(episode: Episode) -> Surveyed | list[Fault]:
            result = _examine(episode, digests, source.file_times)
            advance()
            return result

        results = in_parallel(examine, source.episodes, threads)
    valid = [result for result in results if isinstance(result, Surveyed)]
    faults = [fault for result in results if isinstance(result, list) for fault in result]
    if valid:
        usual = Counter(each.widths for each in valid).most_common(1)[0][0]
        faults += [_odd_width(each, usual) for each in valid if each.widths != usual]
        valid = [each for each in valid if each.widths == usual]
    for what in ("state", "action"):
        names = [extent.names if (extent := getattr(each, what)) else None for each in valid]
        commonest = Counter(filter(None, names)).most_common(1)
        is_odd = [bool(own) and own != commonest[0][0] for own in names]
        faults += [_odd_names(each, what, commonest[0][0]) for each in compress(valid, is_odd)]
        valid = [each for each, odd in zip(valid, is_odd, strict=True) if not odd]
    return valid, faults


def _examine(episode: Episode, digests: FileDigests, file_times: FileTimes) -> Surveyed | list[Fault]:
    """Checks one episode's table and cameras. Returns its summary, or all its faults."""
    messages = []
    footage = {}
    try:
        table = checked_table(episode)
    except InputError as error:
        messages.append(str(error))
    try:
        with limits.reading(episode.file):
            cameras = episode.cameras()
    except InputError as error:
        cameras = {}
        messages.append(str(error))
    for name, camera in cameras.items():
        try:
            with limits.reading(episode.file):
                footage[name] = found = camera.probe(digests)
            limits.check_frame_size(found.height, found.width, f"The camera {name} of {episode.file}")
        except InputError as error:
            messages.append(str(error))
    if messages:
        return [Fault(episode.id, message) for message in dict.fromkeys(messages)]
    if not footage and table.state is None and table.action is None:
        cause = (
            f"{episode.file} gives no camera, state or action. Name them with `cameras`, `state` or `action`."
        )
        return [Fault(episode.id, cause)]
    return _summarize(episode, table, footage, file_times)


def _summarize(
    episode: Episode, table: Table, footage: Mapping[str, Footage], file_times: FileTimes
) -> Surveyed:
    state, action = table.state, table.action
    camera_warnings = [f"Camera {name}: {text}" for name, each in footage.items() for text in each.warnings]
    return Surveyed(
        episode,
        table.length,
        table.trimmed,
        table.fps,
        table.tasks,
        None if state is None else ValueRange(table.state_names, state.min(axis=0), state.max(axis=0)),
        None if action is None else ValueRange(table.action_names, action.min(axis=0), action.max(axis=0)),
        table_digest(table),
        marks_digest(table),
        tuple(table.marks),
        takeovers(table.marks["intervention"]) if "intervention" in table.marks else (),
        footage,
        (*table.warnings, *camera_warnings),
        file_times,
        facts_of(table),
        table.skews,
        table.intrinsics,
    )


def notes(source: Source, valid: Sequence[Surveyed]) -> list[str]:
    """Returns the source's notes, plus those on trimmed frames and on topics' skew."""
    texts = list(source.notes)
    if trimmed := [each.trimmed for each in valid if each.trimmed]:
        texts.append(f"trim_idle drops {sum(trimmed):,} frames from {len(trimmed)} of the episodes.")
    skews = sorted((age, topic, each.episode.id) for each in valid for topic, age in each.skews.items())
    if worst := {topic: f"{age * 1000:,.1f} ms on {topic} ({episode})" for age, topic, episode in skews}:
        texts.append(f"The worst skew between a row and its message is {some(worst.values(), 16)}.")
    return texts


def mark_counts(valid: Sequence[Surveyed]) -> dict[str, str]:
    """Counts the attempts, the takeovers and the episodes with each mark, under a label for each line."""
    lines = {}
    if attempts := [each for each in valid if each.facts.get("is_attempt")]:
        outcomes = {each.episode.id: each.facts.get("outcome") for each in attempts}
        succeeded, failed = list(outcomes.values()).count("succeeded"), len(failed_among(outcomes))
        counts = {
            "succeeded": succeeded,
            "failed": failed,
            "without an outcome": len(attempts) - succeeded - failed,
        }
        listed = ", ".join(f"{count:,} {what}" for what, count in counts.items() if count)
        lines["Attempts"] = f"{len(attempts):,} of the {len(valid):,} episodes: {listed}"
    if runs := [run for each in attempts for run in each.takeovers]:
        helped = sum(bool(each.takeovers) for each in attempts)
        lines["Takeovers"] = (
            f"{len(runs):,} in {helped:,} of the attempts, with {sum(map(len, runs)):,} frames"
        )
    if names := Counter(name for each in valid for name in each.mark_names):
        lines["Marks"] = (
            ", ".join(f"{name} in {count:,}" for name, count in sorted(names.items()))
            + f" of the {len(valid):,} episodes"
        )
    return lines


def table_digest(table: Table) -> str:
    """Returns a hash of all that the store keeps of a table, but for its marks."""
    arrays = [
        None if rows is None else hashlib.sha256(rows.tobytes()).hexdigest()
        for rows in (table.state, table.action, table.task_index)
    ]
    return fingerprint([table.length, table.fps, table.tasks, table.label, arrays])


def marks_digest(table: Table) -> str | None:
    """Returns a hash of a table's marks, or None if it has none."""
    hashes = {name: hashlib.sha256(values.tobytes()).hexdigest() for name, values in table.marks.items()}
    return fingerprint(hashes) if hashes else None


def _odd_width(odd: Surveyed, usual: tuple[int, ...]) -> Fault:
    return Fault(
        odd.episode.id,
        f"{odd.episode.file} has {odd.widths[0]} state and {odd.widths[1]} action dimensions, where most "
        f"episodes have {usual[0]} and {usual[1]}. Leave it out, or make it a dataset of its own.",
    )


def _odd_names(odd: Surveyed, what: str, usual: Sequence[str]) -> Fault:
    own = getattr(odd, what).names
    ours, theirs = (
        some([name for name in one if name not in other] or one)
        for one, other in ((own, usual), (usual, own))
    )
    return Fault(
        odd.episode.id,
        f"The {what} of {odd.episode.file} has {ours} where most episodes have {theirs}, so its columns "
        f"would hold other joints. Leave it out, or list it in `source` and order its joints with "
        f"recordings.NAME.{what} and `match_joints: position`.",
    )


def in_order(faults: Sequence[Fault]) -> list[Fault]:
    return sorted(faults, key=lambda fault: (natural_key(fault.episode), fault.message))


def refusal(faults: Sequence[Fault], episodes: int) -> InputError:
    """Returns one error that lists all faults."""
    damaged = len({fault.episode for fault in faults})
    lines = [f"{damaged} of {episodes} episodes cannot be used:"]
    sharing: dict[str, list[str]] = {}  # all episodes of one damaged file have the same message
    for fault in in_order(faults):
        sharing.setdefault(fault.message, []).append(fault.episode)
    for message, own in list(sharing.items())[:_FAULTS_SHOWN]:
        lines.append(f"  Episode{'s' if len(own) > 1 else ''} {some(as_ranges(own))}: {message}")
    if len(sharing) > _FAULTS_SHOWN:
        lines.append(f"  ... and {len(sharing) - _FAULTS_SHOWN} more faults.")
    if damaged < episodes:
        lines.append(
            "Repair them, list them in episodes.exclude, or set on_bad_episode: skip to use the rest."
        )
    return InputError("\n".join(lines))
