"""Keep this machine's folders out of an export, since they may name users, customers and projects."""

from functools import partial
from pathlib import Path, PurePath
from typing import Any

from egopipe.layout import MODEL
from egopipe.policy.model_file import ModelFile, copy_model_file
from egopipe.report.description import local_paths


def write_shared_model(file: Path, model: ModelFile, folder: Path) -> None:
    """Copy a model file into `folder`, with each local path that it records cut to its last part."""
    paths = {*local_paths(model), *model.provenance.get("files", {}).values()}
    copy_model_file(file, folder / MODEL, partial(_without_folders, paths=paths))


def _without_folders(value: Any, paths: set[str]) -> Any:
    """Return plain data without the folders of `paths`, in its keys and its texts."""
    if isinstance(value, dict):
        # The faults of skipped episodes quote their files, by paths of any form.
        if isinstance(skipped := value.get("skipped"), dict):
            value = value | {"skipped": dict.fromkeys(skipped, "damaged")}
        return {_without_folders(key, paths): _without_folders(each, paths) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_without_folders(each, paths) for each in value)
    if not isinstance(value, str) or "/" not in value:
        return value
    if value in paths:
        return PurePath(value).name
    folders = {str(PurePath(path).parent) for path in paths if path.startswith(("/", "~"))} - {"/"}
    for folder in sorted(folders, key=len, reverse=True):
        value = value.replace(f"{folder}/", "")
    return value
