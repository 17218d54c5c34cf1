"""Hashes the code of the plug-ins that read or generate a dataset's source. Does not import NumPy."""

from egopipe.base.errors import EgopipeError
from egopipe.base.hashes import FileDigests
from egopipe.config.datasets import DatasetConfig
from egopipe.data.sources import registry
from egopipe.data.sources.listing import FileTree
from egopipe.data.sources.recordings import Recording, find_recordings, settings_of
from egopipe.layout import SIM_SOURCE, Layout, listed_sources
from egopipe.plan.artifacts import Artifact
from egopipe.sim.registry import read_source, suite_code

_GENERATED = ("sample:", SIM_SOURCE)


def plugin_inputs(
    config: DatasetConfig, layout: Layout, artifact: Artifact, digests: FileDigests
) -> dict[str, str]:
    """Returns those hashes as inputs of a store's recipe. There are none unless the source uses a plug-in."""
    inputs: dict[str, str] = {}
    entries = listed_sources(config.source)
    for entry in entries:
        if entry.startswith(SIM_SOURCE):
            inputs |= suite_code(read_source(entry), digests)
    if all(each.startswith(_GENERATED) for each in entries) or not (plug_ins := registry.plug_ins()):
        return inputs
    try:
        trees = [
            (tree, own)
            for each in find_recordings(config.source, layout).recordings
            if (own := settings_of(each, config)) and (tree := _files_of(each, layout))
        ]
    except EgopipeError:  # a store stays usable when its source is gone, and a conversion reports the cause
        published = artifact.published()
        earlier = published.recipe.inputs if published else {}
        return inputs | {
            key: digest for key, digest in earlier.items() if key.startswith("the reader's code")
        }
    used = [each for each in plug_ins if any(any(each.files(tree, own)) for tree, own in trees)]
    return inputs | registry.format_code(used, digests)


def _files_of(recording: Recording, layout: Layout) -> FileTree | None:
    """Returns a recording's files, or None if egopipe generates them."""
    if recording.copy:
        return recording.copy.by_names()
    if recording.tree or recording.source.startswith(_GENERATED):
        return recording.tree
    from egopipe.data.sources.hub import listed

    return listed(recording.source, layout.sources)[0]
