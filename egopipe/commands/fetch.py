"""`egopipe fetch`: the downloads alone, for a login node whose compute nodes have no network."""

from egopipe.base import console
from egopipe.config.loading import LoadedConfig

_LOG = "fetch.log"


def fetch_dataset(loaded: LoadedConfig, dataset: str) -> None:
    from egopipe.data.sources.opening import open_source

    config = loaded.config.dataset(dataset)
    with console.logged_to(loaded.layout.dataset(dataset) / _LOG):
        source = open_source(config.source, config, loaded.layout)
    print(f"{dataset}: the files of {len(source.episodes)} episodes are on this disk.")


def fetch_run(loaded: LoadedConfig, run: str) -> None:
    """The pretrained weights and tokenizers go to the Hugging Face cache."""
    pretrained = loaded.config.run(run).model.pretrained_parts()
    if pretrained.hub_names():
        with console.logged_to(loaded.layout.run(run) / _LOG):
            pretrained.download()
    print(f"{run}: its model needs no further download.")
