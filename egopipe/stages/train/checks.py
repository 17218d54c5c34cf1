"""Checks of a run's datasets before its training: empty prompts, and mixtures."""

from collections.abc import Iterator, Mapping, Sequence

from egopipe.actions.naming import Vector, counterparts
from egopipe.base import console
from egopipe.config.datasets import DatasetConfig
from egopipe.config.models import ModelSettings
from egopipe.config.runs import RunConfig
from egopipe.data.pairing import space_for
from egopipe.data.store import Store, StoredEpisode

_SAME_DURATION = 1.1
_PLACEHOLDERS = {"": "an empty task", "debug": "the task 'debug', which is EgoVerse's placeholder"}


def warn_before_training(run: RunConfig, datasets: Mapping[str, tuple[DatasetConfig, Store]]) -> None:
    """Print the model's warnings, and notes on the run's datasets. The model's own check may also raise."""
    warn_of_empty_prompts(run.model, {name: store.episodes for name, (_, store) in datasets.items()})
    for warning in run.model.check(run, _action_names(datasets)):
        console.warn(warning)
    for note in mixture_warnings(datasets):
        console.notice(note)


def warn_of_empty_prompts(model: ModelSettings, datasets: Mapping[str, Sequence[StoredEpisode]]) -> None:
    tasks = {task for episodes in datasets.values() for each in episodes for task in each.tasks or [""]}
    # To a model that only tells its tasks apart, the words of a single one mean nothing.
    if not model.capabilities.reads_prompt or (model.capabilities.prompt_is_label and len(tasks) == 1):
        return
    for name, episodes in datasets.items():
        for text, description in _PLACEHOLDERS.items():
            if found := [each.id for each in episodes if text in map(str.strip, each.tasks or [""])]:
                console.notice(
                    f"{len(found):,} of {len(episodes):,} episodes of {name}, such as {found[0]}, have "
                    f"{description}. {model.label} takes that as its prompt. Describe the task in the "
                    f"recordings, or for all episodes in datasets.{name}.task."
                )


def _action_names(datasets: Mapping[str, tuple[DatasetConfig, Store]]) -> dict[str, tuple[str, ...]]:
    """Name each dataset's action dimensions as the model sees them."""
    return {
        name: space_for(settings, store).names(None, store.manifest.action_names)[1]
        for name, (settings, store) in datasets.items()
    }


def mixture_warnings(datasets: Mapping[str, tuple[DatasetConfig, Store]]) -> Iterator[str]:
    # People move faster than robots, which is why EgoVerse gives them a shorter window.
    has_robots = any(settings.actions.convention == "camera_frame" for settings, _ in datasets.values())
    timed = {
        name: (settings.actions.frames, store.episodes[0].fps)
        for name, (settings, store) in datasets.items()
        if not (has_robots and settings.actions.convention == "egocentric")
    }
    seconds = {name: frames / fps for name, (frames, fps) in timed.items()}
    if max(seconds.values()) > _SAME_DURATION * min(seconds.values()):
        each = "; ".join(
            f"{seconds[name]:.2f} s in {name} ({frames} frames at {fps:.4g} fps)"
            for name, (frames, fps) in timed.items()
        )
        yield (
            f"A chunk of actions lasts different times in these datasets: {each}. Bring them to one rate "
            "with `resample`, or to one duration with `actions.horizon`."
        )
    groups: list[list[str]] = []
    for name, (_, store) in datasets.items():
        alike = next((group for group in groups if _is_one_robot(datasets[group[0]][1], store)), None)
        if alike is None:
            groups.append([name])
        else:
            alike.append(name)
    for group in (group for group in groups if len(group) > 1):
        yield (
            f"{' and '.join(group)} look like one robot, with the same joints and cameras. As datasets of "
            "their own they get separate statistics, and the model must be told which to act as. To train "
            "one robot, list their recordings in one dataset's `source`."
        )


def _is_one_robot(one: Store, other: Store) -> bool:
    for what in ("state", "action"):
        ours, theirs = (
            Vector(getattr(store, f"{what}_dim") or 0, getattr(store.manifest, f"{what}_names"))
            for store in (one, other)
        )
        are_named = all(ours.keys()) and all(theirs.keys())
        if ours.width != theirs.width or (are_named and None in counterparts(ours, theirs)):
            return False
    return one.cameras == other.cameras or not set(one.cameras).isdisjoint(other.cameras)
