"""Check for demonstrations that failed, have no task or two tasks, begin with a long wait, or jump."""

import json
from collections import defaultdict
from collections.abc import Iterator

from egopipe.data.checks.finding import Finding, as_setting, exclusion
from egopipe.data.checks.profile import Profile
from egopipe.data.episode_ids import in_words
from egopipe.data.marks import failed_among

# A wait is long if it lasts both a second and this fraction of the episode, or else this many seconds.
_IDLE_FRACTION, _IDLE_SECONDS = 0.25, 5.0
_CONTRADICTIONS_NAMED = 5
_SPIKES = 0.01  # a fraction of the rows; more would move the quantiles that scale a dimension


def failures(profiles: list[Profile]) -> Iterator[Finding]:
    """Find demonstrations that are marked as failed. A failed attempt is something to learn from."""
    profiles = [each for each in profiles if not each.is_attempt]
    if failed := failed_among({each.id: each.outcome for each in profiles}):
        remedy = "`episodes: {exclude_failed: true}` leaves them out."
        yield Finding(
            f"{len(failed):,} of the {len(profiles):,} demonstrations are marked as failed, and would be "
            f"imitated: {in_words(failed)}. "
            + (remedy if len(failed) < len(profiles) else "Add some that succeed to `source`.")
            + " If a policy made them, set `attempts: true` to learn from them.",
            "failed",
            failed,
            "failed_episodes",
        )


def unclear_attempts(profiles: list[Profile]) -> Iterator[Finding]:
    """Find recordings that count as attempts only for an `intervention` column that none of them sets."""
    by_recording = defaultdict(list)
    for each in profiles:
        if each.is_attempt:
            by_recording[each.id.rpartition("/")[0]].append(each)
    for recording, own in by_recording.items():
        if all(each.may_be_demonstration for each in own):
            ids = [each.id for each in own]
            by_person, by_policy = (
                f"recordings: {{{json.dumps(recording)}: {{attempts: {value}}}}}"
                if recording
                else f"attempts: {value}"
                for value in ("false", "true")
            )
            yield Finding(
                f"The `intervention` column of {in_words(ids)} is never set, so it does not tell who acted. "
                f"If a person did, set `{by_person}`, or most of it would not be imitated. If a policy did, "
                f"set `{by_policy}`.",
                "maybe a demonstration",
                ids,
                "maybe_demonstrations",
            )


def task_texts(profiles: list[Profile]) -> Iterator[Finding]:
    """Find empty task texts, and episodes whose listed task differs from their rows' task."""
    # It is not a fault if no episode records a task.
    lacking = [each.id for each in profiles if not all(map(str.strip, each.tasks or ("",)))]
    if lacking and any(each.tasks for each in profiles):
        yield Finding(
            f"The task text is empty in {len(lacking):,} of the {len(profiles):,} episodes, so a model would "
            f"get no instruction there: {in_words(lacking)}. Give them one with `tasks`, or all with `task`.",
            "no task",
            lacking,
        )
    contradicted = defaultdict(list)
    for each in profiles:
        if each.listed_task is not None:
            contradicted[each.listed_task, each.tasks[0]].append(each.id)
    for number, ((listed, used), episodes) in enumerate(contradicted.items()):
        text = (
            f"The list of episodes gives {in_words(episodes)} the task {listed!r}, but the rows have "
            f"{used!r}, which is used. If the list is right, give that text to {as_setting(episodes)} in "
            "`tasks`."
        )
        if number == _CONTRADICTIONS_NAMED:
            others = [episode for own in list(contradicted.values())[number:] for episode in own]
            text = f"The list and the rows also disagree on the task of {in_words(others)}."
        shown = text if number <= _CONTRADICTIONS_NAMED else ""
        yield Finding(shown, "two tasks", episodes, "wrong_task")


def idle_starts(profiles: list[Profile]) -> Iterator[Finding]:
    """Find demonstrations that begin with a long wait. That is harmless unless it is the rule."""
    profiles = [each for each in profiles if not each.is_attempt]
    idle = {
        each.id: each.idle / each.fps
        for each in profiles
        if each.idle >= min(_IDLE_SECONDS * each.fps, max(each.fps, _IDLE_FRACTION * each.length))
    }
    if idle:
        yield Finding(
            f"Nothing moves for up to {max(idle.values()):.1f} s at the start of {in_words(idle)}, so a "
            "policy can learn to stay idle. `trim_idle: true` drops those frames.",
            "idle start",
            list(idle),
            "idle_start" if 2 * len(idle) > len(profiles) else None,
        )


def jumps(profiles: list[Profile]) -> Iterator[Finding]:
    """Find episodes in which the joints jump away for single rows. A rare glitch is harmless.

    An attempt's actions may jump, since they are whatever the policy chose.
    """
    for what in ("state", "action"):
        judged = [
            each for each in profiles if getattr(each, what) and not (each.is_attempt and what == "action")
        ]
        spikes = {each.id: getattr(each, what).spikes for each in judged}
        spoilt = [each.id for each in profiles if spikes.get(each.id, 0) > max(2, _SPIKES * each.length)]
        if spoilt:
            yield Finding(
                f"The {what} jumps away and back in {sum(map(spikes.__getitem__, spoilt)):,} rows of "
                f"{in_words(spoilt)}, as if two publishers took turns or readings were lost. Choose other "
                f"columns with `{what}`, or set {exclusion(spoilt)}.",
                "jumps",
                spoilt,
                "jumping_values",
                what,
            )
