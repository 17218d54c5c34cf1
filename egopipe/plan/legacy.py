"""Keep the results of releases 0.1 and 0.2 intact and current."""

import os
from contextlib import suppress
from dataclasses import replace

from egopipe.base.files import copy, read_json, write_json
from egopipe.layout import HISTORY
from egopipe.plan.artifacts import Artifact, Recipe

_CODE = ("the model's code in ", "the reader's code in ")


def without_first_code(recipe: Recipe, artifact: Artifact, remembers: bool, is_old: bool = True) -> Recipe:
    """Return the recipe without its plug-in's code, if an earlier release began that result.

    Those hashed no code. The code that is first met here is noted, and the result is stale once that changes.
    `is_old` is False if this release has published the result. Then only an existing note counts.
    """
    code = {name: digest for name, digest in recipe.inputs.items() if name.startswith(_CODE)}
    if not code:
        return recipe
    old = replace(recipe, inputs={name: digest for name, digest in recipe.inputs.items() if name not in code})
    if not (artifact.history(old).is_dir() or artifact.current(old)):
        return recipe
    note = artifact.folder / f".{artifact.stage}-code.json"
    if note.exists():
        return old if read_json(note, "Delete it, and run the step with --force.") == code else recipe
    if not is_old:
        return recipe
    if remembers:
        with suppress(OSError):  # the results may be someone else's, and read-only
            write_json(note, code)
    return old


def unshare(artifact: Artifact) -> None:
    """Replace a published hard link with a copy. If that fails, or the artifact is locked, do nothing.

    Writing to the published file would otherwise change the history's file too.
    """
    main = artifact.paths[0]
    with suppress(OSError):
        if main.stat().st_nlink > 1:
            with artifact.locked(_give_up):
                if any(map(main.samefile, artifact.folder.glob(f"{HISTORY}/*/{main.name}"))):
                    times = main.stat()
                    copy(main, main)
                    os.utime(main, ns=(times.st_atime_ns, times.st_mtime_ns))


def _give_up() -> None:
    raise BlockingIOError
