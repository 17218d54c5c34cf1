"""Decides which encoders, stems and head each embodiment uses.

Modules are numbered, because the names of datasets and cameras come from users and may contain dots.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count

from egopipe.base.errors import InputError, suggest
from egopipe.config.cameras import Cameras
from egopipe.models.hpt.settings import HptSettings
from egopipe.models.interface import Embodiment


@dataclass(frozen=True)
class EmbodimentModules:
    """The numbers of the modules that one embodiment's inputs and actions pass through."""

    embodiment: Embodiment
    state_stem: int | None
    camera_stems: dict[str, int]  # in the trunk's order: its own cameras, then the shared one
    head: int
    action_slots: tuple[int, ...]  # the head's dimension for each of the embodiment's


def wire(settings: HptSettings, embodiments: Sequence[Embodiment]) -> dict[str, EmbodimentModules]:
    """Return each embodiment's modules, by its name. Raises if the settings do not fit the datasets."""
    _check_names(settings, embodiments)
    all_stems = settings.camera_stems([Cameras(each.cameras, each.roles) for each in embodiments])
    state_numbers, wirings = count(), {}
    for index, (embodiment, stems) in enumerate(zip(embodiments, all_stems, strict=True)):
        wirings[embodiment.name] = EmbodimentModules(
            embodiment,
            state_stem=next(state_numbers) if embodiment.state_dim else None,
            camera_stems=stems,
            head=index if settings.heads == "separate" else 0,
            action_slots=_action_slots(settings, embodiment),
        )
    return wirings


def _check_names(settings: HptSettings, embodiments: Sequence[Embodiment]) -> None:
    cameras = {camera for embodiment in embodiments for camera in embodiment.cameras}
    for camera in settings.shared_cameras or ():
        if camera not in cameras:
            raise InputError(f"model.shared_cameras: no dataset has {camera!r}. {suggest(camera, cameras)}")
    for each in embodiments:
        if len(named := settings.shared_among(Cameras(each.cameras, each.roles))) > 1:
            raise InputError(f"model.shared_cameras names {named} of {each.name}. Keep one per dataset.")
    datasets = [embodiment.name for embodiment in embodiments]
    for name in settings.action_slots:
        if name not in datasets:
            raise InputError(
                f"model.action_slots: the run has no dataset {name!r}. {suggest(name, datasets)}"
            )
    if settings.ot_weight and len(datasets) < 2:
        raise InputError(
            "model.ot_weight aligns datasets, and the run has only one. Add one, or set it to 0."
        )


def _action_slots(settings: HptSettings, embodiment: Embodiment) -> tuple[int, ...]:
    slots = settings.action_slots.get(embodiment.name, tuple(range(embodiment.action_dim)))
    if not len(slots) == len(set(slots)) == embodiment.action_dim:
        raise InputError(
            f"model.action_slots.{embodiment.name} is {list(slots)}. Give {embodiment.action_dim} different"
            " numbers, one for each dimension of its actions."
        )
    return slots
