import re
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from egopipe.base.errors import InputError
from egopipe.commands.inspect import inspect_source
from egopipe.config.datasets import ReadSettings
from egopipe.layout import Layout
from tests.support.converting import convert, dag_for
from tests.support.numbered import numbered_frames, read, states


@pytest.fixture
def source(plugin, tmp_path):
    from egopipe_toy.reader import write

    (tmp_path / "source").mkdir()
    for number in range(2):
        state = states(number, 4, 3)
        write(tmp_path / f"source/take_{number}.toy", state, state + 0.5, numbered_frames(0, number, 4))
    return tmp_path / "source"


def is_current(source):
    return dag_for(source, source.parent / "results").step("convert", "d").is_current()


def test_it_is_converted_and_only_its_own_files_make_it_stale(source):
    for number, episode in enumerate(convert(source).episodes):
        np.testing.assert_array_equal(episode.action, states(number, 4, 3) + 0.5)
        np.testing.assert_array_equal(episode.frames("eye"), numbered_frames(0, number, 4))
    (source / "preview.mp4").write_text("not read")
    assert is_current(source)
    (source / "take_1.toy").unlink()
    assert not is_current(source)


def test_fingerprinting_it_needs_no_numpy(source):
    script = (
        "import sys; from egopipe.config.loading import load_config;"
        "from egopipe.stages.table import open_dag;"
        "open_dag(load_config([], sys.argv[1:])).step('convert', 'd').recipe; print(*sys.modules)"
    )
    command = [sys.executable, "-c", script, f"results={source.parent / 'r'}", f"datasets.d.source={source}"]
    modules = subprocess.check_output(command, text=True).split()
    assert "egopipe_toy.format" in modules and "numpy" not in modules


def test_without_the_package_the_format_is_unknown(source, plugin):
    plugin()
    with pytest.raises(InputError, match="in no format"):
        read(source)


def test_an_entry_that_is_no_format_is_named(install, tmp_path):
    install("broken", {"egopipe.sources": {"odd": "egopipe_toy.format:files"}})
    with pytest.raises(InputError, match=r"The package broken offers 'odd'.* not an egopipe\.Format"):
        read(tmp_path)


def test_a_reader_need_not_name_its_columns(source, monkeypatch, capsys):
    from egopipe_toy import reader

    named = reader.read
    monkeypatch.setattr(reader, "read", lambda *arguments: replace(named(*arguments), state_columns=()))
    inspect_source(str(source), ReadSettings(), Layout(source.parent / "results"))
    convert(source)
    said = "".join(capsys.readouterr())
    assert re.findall(r"3 dimensions(?: from (\w*))?\s*$", said, re.MULTILINE) == ["", "action"] * 2
    assert said.count("dimensions from") == 2


def test_its_columns_can_be_sliced(source):
    episode = convert(source, {"state": ["state[-1:]", "state[:1]"], "action": "action[1:]"}).episodes[1]
    np.testing.assert_array_equal(episode.state, states(1, 4, 3)[:, [2, 0]])
    np.testing.assert_array_equal(episode.action, states(1, 4, 3)[:, 1:] + 0.5)


@pytest.fixture
def declare(plugin, monkeypatch):
    """Adds optional fields to the toy format's declaration."""
    from egopipe_toy import format as toy

    return lambda **fields: monkeypatch.setattr(toy, "TOY", replace(toy.TOY, **fields))


def test_its_hint_explains_an_unread_file(declare, tmp_path):
    (tmp_path / "take.toy-part").write_text("unfinished")
    declare(hints={r".*\.toy-part": "Finish the recording."})
    with pytest.raises(InputError, match="Finish the recording"):
        read(tmp_path)


def test_it_declares_how_a_parent_folder_splits_and_is_named(source, declare, tmp_path):
    for day in ("monday.toys", "tuesday.toys"):
        shutil.copytree(source, tmp_path / "lab" / day)
    assert read(tmp_path / "lab").episodes[0].id == "monday.toys/take_0"
    declare(suffixes=[".toys"], must_split=lambda tree: bool(tree.matching(r".+/.*\.toy")))
    ids = [episode.id for episode in read(tmp_path / "lab").episodes]
    assert ids == ["monday/take_0", "monday/take_1", "tuesday/take_0", "tuesday/take_1"]
