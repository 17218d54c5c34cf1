"""Where everything lies under the results folder."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

MANIFEST = "manifest.json"
NORM_STATS = "norm_stats.json"
MODEL = "model.ckpt"
METRICS = "metrics.csv"
REPORT = "report.html"
EPISODES = "episodes"
HISTORY = "history"
CHECKPOINTS = "checkpoints"
EXTENSION = "extension"  # holds the checkpoint from which a longer training goes on
SNAPSHOTS = "snapshots"
SWEEPS = "sweeps"
REGISTRATION = "dataset.json"

RESERVED_RUN_NAMES = ("data", "abtests", "sources", SWEEPS)
# It is in the name of the folder of a generated sample. Raise it when the recorder changes.
SAMPLE_VERSION = 1


def packaged_project() -> Path:
    """The folder with the shipped `config/`, `profiles/` and `workflow/`, in a checkout or in a wheel."""
    package = Path(__file__).parent
    return package.parent if (package.parent / "workflow/rules/common.smk").exists() else package / "project"


def local_source(source: str) -> Path | None:
    """The path that a source names; None for a sample or a hub dataset."""
    return None if source.startswith(("sample:", "hf://")) else Path(source).expanduser()


def listed_sources(source: str | Sequence[str]) -> tuple[str, ...]:
    """The entries of a dataset's `source`, which may be a list."""
    return (source,) if isinstance(source, str) else tuple(source)


def for_each_source(source: str | Sequence[str], change: Callable[[str], str]) -> str | list[str]:
    return change(source) if isinstance(source, str) else [change(each) for each in source]


def portable_source(source: str, project: Path) -> str:
    """A source to write down: relative if it lies in the project, so that the two can move together."""
    path = local_source(source)
    if path is None:
        return source
    path, project = path.resolve(), project.resolve()
    return str(path.relative_to(project) if path.is_relative_to(project) else path)


@dataclass(frozen=True)
class Layout:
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
        """Generated samples and downloads."""
        return self.root / "sources"

    @property
    def cache(self) -> Path:
        """Bookkeeping that is rebuilt when missing."""
        return self.root / ".cache"

    @property
    def digests(self) -> Path:
        return self.cache / "digests.json"
