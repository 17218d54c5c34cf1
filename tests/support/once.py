"""Folders that are costly to make, shared by all of xdist's workers."""

import os

from filelock import FileLock


def built_once(tmp_path_factory, name, build):
    """Return a folder that `build(folder)` has filled. The first worker to ask builds it, and others wait."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / name
    done = folder.with_name(f"{name}.done")
    with FileLock(folder.with_name(f"{name}.lock")):
        if not done.exists():
            assert not folder.exists(), f"Building {name} failed in an earlier test, whose error says why."
            folder.mkdir()
            build(folder)
            done.touch()
    return folder
