"""Repair the results that release 0.1 published as hard links into the history."""

import os
from contextlib import suppress

from egopipe.base.files import copy
from egopipe.layout import HISTORY
from egopipe.plan.artifacts import Artifact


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
