"""Remembers the datasets that `convert --source` added, so that later commands find them by name."""

from pathlib import Path
from typing import Any

from egopipe.base.errors import check_format_version
from egopipe.base.files import read_json, write_json
from egopipe.config.layers import Layer
from egopipe.layout import REGISTRATION, Layout, for_each_source, portable_source

REGISTRATION_FORMAT_VERSION = 1


def registered_layers(layout: Layout, configured: dict[str, Any]) -> list[Layer]:
    """Return a layer for each registered dataset, unless the config gives that name a source."""
    layers = []
    for path in sorted(layout.datasets.glob(f"*/{REGISTRATION}")):
        if not Layer("", configured).mentions(("datasets", path.parent.name, "source")):
            stored = read_json(path, "Delete it, and run `egopipe convert --source` again.")
            version = stored.get("format_version") if isinstance(stored, dict) else None
            check_format_version(version, REGISTRATION_FORMAT_VERSION, path)
            layers.append(Layer(str(path), {"datasets": {path.parent.name: stored.get("settings")}}))
    return layers


def register(layout: Layout, dataset: str, settings: dict[str, Any]) -> None:
    """Store a dataset's settings, with a path that stays valid when the project moves."""
    settings = settings | {
        "source": for_each_source(settings["source"], lambda each: portable_source(each, Path.cwd()))
    }
    stored = {"format_version": REGISTRATION_FORMAT_VERSION, "settings": settings}
    write_json(layout.dataset(dataset) / REGISTRATION, stored)
