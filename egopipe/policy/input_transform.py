"""The edits that `convert` made to a dataset, so that a robot's live observations can get the same ones."""

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

from egopipe.config.datasets import DatasetConfig
from egopipe.data.store import Store
from egopipe.images import Crop


class InputTransform(TypedDict, total=False):
    """Camera renames, rotations, flips, crops and the selection of state dimensions.

    It is plain data, since a model file stores it.
    """

    names: Mapping[str, str]  # each renamed camera's new name, keyed by the robot's name for it
    views: Mapping[str, Sequence[Any]]  # the rotation in degrees and the flip, keyed by the new name
    crops: Mapping[str, Crop]  # keyed by the new name
    state_width: int  # of the whole state, of which the model reads `state_kept`
    state_kept: Sequence[int]


def input_transform_of(settings: DatasetConfig, store: Store) -> InputTransform | None:
    """Return a dataset's input transform, or None if it has no such edits.

    Settings for single recordings are ignored, since they only bring those into line with the rest.
    """
    transform = InputTransform()
    names = {old: new for old, new in (settings.rename_cameras or {}).items() if new in store.cameras}
    recorded = {name: name for name in store.cameras} | {new: old for old, new in names.items()}
    views = {name: list(settings.camera_view(old)[1:]) for name, old in recorded.items()}
    if names:
        transform["names"] = names
    if views := {name: view for name, view in views.items() if any(view)}:
        transform["views"] = views
    if crops := store.manifest.about.get("crops"):
        transform["crops"] = crops
    if cut := store.manifest.about.get("state_cut"):
        transform["state_width"], transform["state_kept"] = cut[0], list(cut[1])
    return transform or None
