"""A wheel holds every module, whichever archive it is built from."""

import ast
import subprocess
import sys
import zipfile

import pytest

from tests.support.files import ROOT

pytestmark = pytest.mark.install


def run(*command):
    return subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True).stdout


@pytest.mark.parametrize("archive", ["sdist", "zip"])
def test_each_module_is_code_though_some_are_links_in_the_checkout(tmp_path, archive):
    if archive == "sdist":
        run(sys.executable, "-m", "uv", "build", "--sdist", "--out-dir", tmp_path)
    else:  # as GitHub makes it
        run("git", "archive", "--prefix=egopipe/", "--output", tmp_path / "egopipe.zip", "HEAD")
    (source,) = tmp_path.glob("egopipe*")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, source)
    modules = run("git", "ls-tree", "-r", "--name-only", "HEAD", "egopipe").splitlines()
    assert "egopipe/data/lerobot_files/writer.py" in modules
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        for name in (name for name in modules if name.endswith(".py")):
            ast.parse(wheel.read(name), name)
