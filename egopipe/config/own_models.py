"""Imports the models in a project's own Python files.

Only the user names such a file: in the config's `models`, or in `EGOPIPE_MODELS`. A model file never does.
"""

import os
import sys
import traceback
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import import_module, invalidate_caches
from importlib.util import cache_from_source, find_spec
from pathlib import Path
from typing import Any, NamedTuple

from egopipe.base.errors import InputError
from egopipe.base.files import read_json, write_json
from egopipe.base.hashes import FileDigests, fingerprint
from egopipe.base.machine import user_cache
from egopipe.base.modules import project_modules

VARIABLE = "EGOPIPE_MODELS"


class OwnModel(NamedTuple):
    settings: Any  # its subclass of ModelSettings
    file: Path

    def code(self, digests: FileDigests) -> dict[str, str]:
        """Return the hashes of its file and of the user's files that this imports, as inputs of a recipe."""
        files = project_modules(self.file.stem, self.file.parent)
        return {f"the model's code in {name}": digests.of_file(file) for name, file in files.items()}


@dataclass
class _Imported:
    """What this process has imported, so that it can be replaced after an edit or for another project."""

    digests: dict[Path, str] = field(default_factory=dict)
    files: list[Path] = field(default_factory=list)
    folders: list[str] = field(default_factory=list)  # those that were added to sys.path
    models: dict[str, OwnModel] = field(default_factory=dict)


_imported = _Imported()


def own_models() -> dict[str, OwnModel]:
    """Return the models of the files that were loaded last, by name."""
    return _imported.models


def load(named: Iterable[str | Path]) -> None:
    """Import these files and those in `EGOPIPE_MODELS`, in place of any earlier ones or earlier versions."""
    global _imported
    files = list(dict.fromkeys(map(_checked, [*named, *_in_the_variable()])))
    used = [each.absolute() for file in files for each in project_modules(file.stem, file.parent).values()]
    digests = {each: FileDigests().of_file(each) for each in used}
    if (files, digests) == (_imported.files, _imported.digests):
        return
    if _imported.folders or _imported.digests:
        _forget(_imported)
    for each in used:  # Python would trust this cache after an edit that kept the size and the second
        with suppress(OSError):
            Path(cache_from_source(str(each))).unlink()
    folders = [each for each in dict.fromkeys(str(file.parent) for file in files) if each not in sys.path]
    _imported = _Imported(digests, folders=folders)
    sys.path += folders
    invalidate_caches()
    for file in files:
        _add_models(file)
    _imported.files = files


def remember(files: Iterable[str]) -> None:
    """Note, in the user's own cache, that the config of the working folder has loaded these files."""
    note, files = _note(Path.cwd()), [str(Path(each).expanduser().absolute()) for each in files]
    if files != _noted(note):
        with suppress(OSError):
            write_json(note, files)


def find(name: str) -> OwnModel | None:
    """Return the model that a model file names, from the files that are loaded or else remembered.

    The config is not read, since the folder may have come from a stranger along with the model file.
    """
    load(_imported.files)
    if name not in own_models() and (remembered := _remembered()):
        load(remembered)
    return own_models().get(name)


def may_be_found() -> bool:
    """Return whether `find` has any file to look in."""
    return bool(_imported.files or _in_the_variable() or _remembered())


def _in_the_variable() -> list[str]:
    return [each for each in os.environ.get(VARIABLE, "").split(os.pathsep) if each]


def _remembered() -> list[str]:
    """Return the files that the user's config has loaded in this project before."""
    noted = (_noted(_note(folder)) for folder in (Path.cwd(), *Path.cwd().parents))
    return [each for each in next(filter(None, noted), []) if Path(each).is_file()]


def _note(project: Path) -> Path:
    return user_cache() / "models" / f"{fingerprint(str(project))}.json"


def _noted(note: Path) -> list[str]:
    with suppress(InputError):
        return read_json(note, "")
    return []


def _checked(named: str | Path) -> Path:
    file = Path(named).expanduser().absolute()
    if not file.is_file():
        raise InputError(
            f"{named} does not exist. Name a Python file, by its path from the project's folder."
        )
    if file.suffix != ".py" or not file.stem.isidentifier():
        raise InputError(f"Python cannot import {named} by that name. Rename it, for example to my_model.py.")
    return file


def _forget(earlier: _Imported) -> None:
    files = set(map(str, earlier.digests))
    for name, module in list(sys.modules.items()):
        if getattr(module, "__dict__", {}).get("__file__") in files:
            del sys.modules[name]
    sys.path[:] = [each for each in sys.path if each not in earlier.folders]


def _add_models(file: Path) -> None:
    from egopipe.config.models import ModelSettings, check_own_model

    spec = find_spec(file.stem)
    if not (spec and spec.origin and Path(spec.origin).resolve() == file.resolve()):
        raise InputError(f"{file} has the name of another module, {file.stem}. Rename it.")
    try:
        module = import_module(file.stem)
    except (Exception, SystemExit) as error:
        frames = [each for each in traceback.extract_tb(error.__traceback__) if each.filename == spec.origin]
        line = f" at line {frames[-1].lineno}" if frames else ""
        raise InputError(f"Importing {file} failed{line}, with {type(error).__name__}: {error}.") from error
    defined = (
        each for each in vars(module).values() if isinstance(each, type) and each.__module__ == file.stem
    )
    classes = [each for each in defined if issubclass(each, ModelSettings)]
    if not (named := [each for each in classes if "name" in each.__annotations__]):
        raise InputError(
            f'{file} defines no model. Subclass egopipe.ModelSettings, with `name: Literal["NAME"] = "NAME"`.'
        )
    for each in named:
        _imported.models[check_own_model(each, file)] = OwnModel(each, file)
