"""The names of the files and folders under the results folder."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from egopipe.base.addresses import is_remote

MANIFEST = "manifest.json"
NORM_STATS = "norm_stats.json"
MODEL = "model.ckpt"
METRICS = "metrics.csv"
REPORT = "report.html"
EPISODES = "episodes"
HISTORY = "history"
CONVERTED = "recordings"  # under `compare --out`, for a dataset that the project does not have
CHECKPOINTS = "checkpoints"
EXTENSION = "extension"  # holds the checkpoint from which a longer training resumes
SNAPSHOTS = "snapshots"
SWEEPS = "sweeps"
REGISTRATION = "dataset.json"

RESERVED_RUN_NAMES = ("data", "abtests", "sources", SWEEPS)
SIM_SOURCE = "sim:"  # begins a source of generated demonstrations
# Part of a generated sample's folder name. Raise it when the sample recorder changes.
SAMPLE_VERSION = 1


def packaged_project() -> Path:
    """Return the folder with the shipped `config/`, `profiles/` and `workflow/`, in a checkout or a wheel."""
    package = Path(__file__).parent
    return package.parent if (package.parent / "workflow/rules/common.smk").exists() else package / "project"


def local_source(source: str) -> Path | None:
    """Return the path that a source names, or None for a sample, a simulator or an address."""
    return (
        None if source.startswith(("sample:", SIM_SOURCE)) or is_remote(source) else Path(source).expanduser()
    )


def listed_sources(source: str | Sequence[str]) -> tuple[str, ...]:
    """Return a dataset's `source`, which is one string or a list, as a tuple."""
    return (source,) if isinstance(source, str) else tuple(source)


def for_each_source(source: str | Sequence[str], change: Callable[[str], str]) -> str | list[str]:
    """Apply `change` to each entry of a `source`, which stays a string or a list."""
    return change(source) if isinstance(source, str) else [change(each) for each in source]


def portable_source(source: str, project: Path) -> str:
    """Return a source as it should be stored.

    A path inside the project is made relative, so that the two can move together.
    """
    path = local_source(source)
    if path is None:
        return source
    path, project = path.resolve(), project.resolve()
    return str(path.relative_to(project) if path.is_relative_to(project) else path)


@dataclass(frozen=True)
class Layout:
    """The paths under one results folder."""

    root: Path

    @property
    def datasets(self) -> Path:
        return self.root / "data"

    def dataset(self, name: str) -> Path:
        return self.datasets / name

    def run(self, name: str) -> Path:
        return self.root / name

    @property
    def sources(self) -> Path:
        """The folder of generated samples and downloads."""
        return self.root / "sources"

    @property
    def cache(self) -> Path:
        """The folder of cached data, which is rebuilt when missing."""
        return self.root / ".cache"

    @property
    def digests(self) -> Path:
        return self.cache / "digests.json"
