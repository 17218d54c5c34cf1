"""What each stage depends on. The Snakefile, the stages and `status` all take staleness from here."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

from egopipe.base import console
from egopipe.base.errors import InputError
from egopipe.base.files import write_text
from egopipe.base.hashes import FileDigests, fingerprint
from egopipe.config.runs import RunConfig
from egopipe.config.schema import Config
from egopipe.layout import MANIFEST, METRICS, MODEL, NORM_STATS, REPORT, SAMPLE_VERSION, Layout, local_source
from egopipe.plan.artifacts import Artifact, Recipe
from egopipe.plan.steps import PENDING, Step, setting_changes

# Raise a stage's version when the same inputs and settings come to give another result.
VERSIONS = {"convert": 1, "report": 1, "normstats": 1, "train": 1}

_SOURCE = "the source's content"


class Plan:
    """Ask for a step after building its inputs, to have its final recipe. `with` saves the file hashes."""

    def __init__(self, config: Config, layout: Layout) -> None:
        self.config, self.layout = config, layout
        self.digests = FileDigests(layout.digests)
        self._source_digests: dict[str, str] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.digests.save()

    def conversion(self, dataset: str) -> Step:
        settings = self.config.dataset(dataset).conversion_settings()
        artifact = Artifact("convert", self.layout.dataset(dataset), (MANIFEST,), self.digests)

        def recipe() -> Recipe:
            return _recipe("convert", settings, {_SOURCE: self._source_digest(dataset, artifact)})

        return Step(dataset, artifact, recipe, after=lambda: self._remember_source(dataset))

    def dataset_report(self, dataset: str) -> Step:
        conversion = self.conversion(dataset)

        def recipe() -> Recipe:
            receipt = conversion.finished()
            inputs = {"the store": receipt.outputs[MANIFEST] if receipt else PENDING}
            return _recipe("report", {"holdout": self.config.dataset(dataset).holdout}, inputs)

        return self.step("report", dataset, self.layout.dataset(dataset), (REPORT,), recipe, [conversion])

    def statistics(self, dataset: str) -> Step:
        def recipe() -> Recipe:
            settings = self.config.dataset(dataset).statistics_settings()
            return _recipe(
                "normstats", settings, {"the states and actions": self._content(dataset, "tables")}
            )

        folder = self.layout.dataset(dataset)
        return self.step("normstats", dataset, folder, (NORM_STATS,), recipe, [self.conversion(dataset)])

    def training(self, run: str) -> Step:
        settings = self.config.run(run)
        needs = [self.conversion(dataset) for dataset in settings.shares]
        needs += [self.statistics(name) for name in settings.shares if not settings.statistics_file(name)]
        outputs = (MODEL, METRICS, REPORT)
        return self.step(
            "train", run, self.layout.run(run), outputs, lambda: self.training_recipe(settings), needs
        )

    def step(
        self,
        stage: str,
        name: str,
        folder: Path,
        outputs: tuple[str, ...],
        recipe: Callable[[], Recipe],
        needs: list[Step],
    ) -> Step:
        return Step(name, Artifact(stage, folder, outputs, self.digests), recipe, needs)

    def training_recipe(self, run: RunConfig) -> Recipe:
        settings: dict[str, Any] = {
            "datasets": run.shares,
            "data": {},
            "model": run.model.model_dump(mode="json", exclude=set(run.model.NEUTRAL)),
            "augment": run.augment.model_dump(mode="json"),
            "train": run.train.model_dump(mode="json", exclude=set(run.train.NEUTRAL)),
            "normalization": run.normalization,
        }
        inputs = {}
        for name in run.shares:
            dataset = self.config.dataset(name)
            inputs[f"the states and actions of {name}"] = self._content(name, "tables")
            inputs[f"the frames of {name}"] = self._content(name, "frames")
            settings["data"][name] = dataset.statistics_settings() | {"normstats": VERSIONS["normstats"]}
            if file := run.statistics_file(name):
                del settings["data"][name]["stats"], settings["data"][name]["normstats"]
                inputs[f"the statistics file of {name}"] = self.digests.of_tree(Path(file).expanduser())
        for key, value in run.model.input_files().items():
            if (path := Path(value).expanduser()).exists():  # otherwise it is a name on the hub
                del settings["model"][key]
                inputs[f"the content of model.{key}"] = self.digests.of_tree(path)
        if run.init_from:
            inputs["the checkpoint in init_from"] = self.digests.of_tree(Path(run.init_from).expanduser())
        return _recipe("train", settings, inputs)

    def _content(self, dataset: str, part: str) -> str:
        """The fingerprint that the store's tables or frames will have, if that is known before converting."""
        conversion = self.conversion(dataset)
        if receipt := conversion.finished():
            return receipt.facts[part]
        published = conversion.artifact.published()
        if part == "tables" and published:
            old, new = published.recipe, conversion.recipe
            only_images = all(
                key.startswith("images.") for key in setting_changes(old.settings, new.settings)
            )
            if only_images and (old.version, old.inputs) == (new.version, new.inputs):
                return published.facts[part]
        return PENDING

    def _source_digest(self, dataset: str, artifact: Artifact) -> str:
        if dataset not in self._source_digests:
            source = self.config.dataset(dataset).source
            path = local_source(source)
            if path is None:
                digest = fingerprint([source, SAMPLE_VERSION if source.startswith("sample:") else None])
            elif path.exists():
                digest = self.digests.of_tree(path, skip=self.layout.root)
            else:
                digest = self._digest_of_absent_source(dataset, path, artifact)
            self._source_digests[dataset] = digest
        return self._source_digests[dataset]

    def _digest_of_absent_source(self, dataset: str, path: Path, artifact: Artifact) -> str:
        """A store outlives its source, but must not stand in for a new path that is mistyped."""
        note, published = self._source_note(dataset), artifact.published()
        if published and note.exists() and note.read_text(encoding="utf-8") == self._source_identity(dataset):
            console.warn(f"{path} is not there, so {dataset} is taken as it was last converted.")
            return published.recipe.inputs[_SOURCE]
        raise InputError(f"{path} does not exist. Correct datasets.{dataset}.source, or --source.")

    def _remember_source(self, dataset: str) -> None:
        note, identity = self._source_note(dataset), self._source_identity(dataset)
        if not note.exists() or note.read_text(encoding="utf-8") != identity:
            write_text(note, identity)

    def _source_identity(self, dataset: str) -> str:
        source = self.config.dataset(dataset).source
        path = local_source(source)
        return fingerprint(str(path.resolve()) if path else source)

    def _source_note(self, dataset: str) -> Path:
        return self.layout.dataset(dataset) / ".source"


def _recipe(stage: str, settings: dict[str, Any], inputs: dict[str, str]) -> Recipe:
    return Recipe(stage, VERSIONS[stage], settings, inputs)
