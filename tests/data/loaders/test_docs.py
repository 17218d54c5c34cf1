import re

import numpy as np

from tests.support.clips import write_clip
from tests.support.files import ROOT
from tests.support.stores import random_episodes, write_store


def test_the_examples_run_and_have_the_shapes_that_they_state(tmp_path, monkeypatch):
    page = (ROOT / "docs/python-api.md").read_text(encoding="utf-8")
    write_store(tmp_path / "results/data/aloha_pen", random_episodes([9], cameras=["cam_high"], width=14))
    write_clip(tmp_path / "videos/wave/0.mp4", 64)
    np.arange(5000, dtype=np.uint16).tofile(tmp_path / "train.bin")
    monkeypatch.chdir(tmp_path)
    names = {}
    for example in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        if not re.search("from lerobot|egopipe.Project|ModelSettings", example):  # other tests run those
            exec(example, names)
    expected = {
        "images": (2, 8, 12, 3),
        "frames": (32, 2, 8, 12, 3),
        "actions": (32, 50, 14),
        "is_pad": (32, 50),
        "clips": (8, 8, 3, 112, 112),
        "targets": (32, 1024),
    }
    assert {name: names[name].shape for name in expected} == expected
