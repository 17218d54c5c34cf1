import os
import sys
import tomllib
from pathlib import Path

import pytest

HERE = Path(__file__).parent


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Makes a package's entry points visible as pip does, to this process and to its children."""

    def add(name, entry_points):
        info = tmp_path / f"site of {name}" / f"{name.replace('-', '_')}-1.0.dist-info"
        info.mkdir(parents=True)
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
        lines = []
        for group, entries in entry_points.items():
            lines += [f"[{group}]", *(f"{key} = {value}" for key, value in entries.items())]
        (info / "entry_points.txt").write_text("\n".join(lines))
        for folder in (HERE, info.parent):
            monkeypatch.syspath_prepend(folder)
            monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
        return lambda: sys.path.remove(str(info.parent))

    return add


@pytest.fixture
def plugin(install):
    """Installs the toy package as its pyproject.toml describes it. Calling the result uninstalls it."""
    project = tomllib.loads((HERE / "pyproject.toml").read_text())["project"]
    return install(project["name"], project["entry-points"])
