"""Running `egopipe export`, and passing a tiny model off as the published one."""

import json

import pytest

from egopipe.cli import main
from egopipe.models.pi05.sizes import SIZES
from tests.support.models import write_model
from tests.support.pi05 import sentencepiece_model


def export(*options, status=0):
    with pytest.raises(SystemExit) as ended:
        main(["export", *map(str, options)])
    assert ended.value.code == status


def export_file(file, target, *options, status=0):
    """Export a model file, and return the export's folder, which lies beside it."""
    out = file.parent / f"for {target}"
    export("--checkpoint", file, "--format", target, "--out", out, *options, status=status)
    return out


def read(path):
    return json.loads(path.read_text())


def published_model_writer(folder, monkeypatch):
    """Return a `write_model` whose models pass for the published one.

    The size `base` is shrunk to `tiny`, and a small tokenizer stands in for PaliGemma's.
    """
    monkeypatch.setitem(SIZES, "base", SIZES["tiny"])
    monkeypatch.setattr("egopipe.models.pi05.export.exported_model.PUBLISHED_VOCABULARY", 320)
    assets = {"tokenizer.model": sentencepiece_model()}

    def write(*robots, **settings):
        published = {"size": "base", "weights": "random", "tokenizer": "paligemma", "assets": assets}
        return write_model(folder / "model.ckpt", robots, **published | settings)

    return write
