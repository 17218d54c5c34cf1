"""The way from what a robot sends to what its dataset stored: the same edits that `convert` made."""

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

from egopipe.config.datasets import DatasetConfig
from egopipe.data.store import Store


class InputTransform(TypedDict, total=False):
    """It is plain data, since a model file keeps it."""

    names: Mapping[str, str]  # each renamed camera's new name, by the robot's own
    views: Mapping[str, Sequence[Any]]  # the degrees and the flip, by the new name
    state_width: int  # of the whole state, of which the model reads `state_kept`
    state_kept: Sequence[int]


def input_transform_of(settings: DatasetConfig, store: Store) -> InputTransform | None:
    """The settings of single recordings only bring those into line with the rest, so they do not count."""
    intake = InputTransform()
    names = {old: new for old, new in (settings.rename_cameras or {}).items() if new in store.cameras}
    recorded = {name: name for name in store.cameras} | {new: old for old, new in names.items()}
    views = {name: list(settings.camera_view(old)[1:]) for name, old in recorded.items()}
    if names:
        intake["names"] = names
    if views := {name: view for name, view in views.items() if any(view)}:
        intake["views"] = views
    if cut := store.manifest.about.get("state_cut"):
        intake["state_width"], intake["state_kept"] = cut[0], list(cut[1])
    return intake or None
