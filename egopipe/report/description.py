"""Describe how a model was made, from its file alone.

`describe`, the training page and the model card all show this.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import PurePath
from typing import Any, NamedTuple

from egopipe.base.addresses import BUCKET_SCHEMES, scheme_of
from egopipe.base.files import natural_key
from egopipe.base.text import counted
from egopipe.config.datasets import LIST_KEYS
from egopipe.config.urdf import Kinematics
from egopipe.layout import listed_sources, local_source
from egopipe.plan.artifacts import flatten
from egopipe.policy.model_file import ModelFile
from egopipe.policy.robot import Robot
from egopipe.report.tables import as_text

_MOST_NAMED = 40
_UNKNOWN = "not recorded"

Facts = list[tuple[str, str]]


class DescriptionSection(NamedTuple):
    """One section of a description."""

    heading: str
    name: str | None  # the user's name for it, such as a dataset's
    facts: Facts


def description(model: ModelFile, with_folders: bool = True) -> list[DescriptionSection]:
    """Return the sections of a model's description.

    Without `with_folders`, paths are cut to their last part, for a text that others will read.
    """
    provenance = model.provenance
    names = {} if with_folders else {text: PurePath(text).name for text in local_paths(model)}

    def part(heading: str, name: str | None, facts: Iterable[tuple[str, Any]]) -> DescriptionSection:
        texts = ((label, as_text(value)) for label, value in facts if value is not None)
        return DescriptionSection(heading, name, [(label, names.get(text, text)) for label, text in texts])

    return [
        part("Model", None, _model(model)),
        *(part("Dataset", robot.name, _dataset(robot, provenance, with_folders)) for robot in model.robots),
        part("Settings", None, flatten(model.settings.training_settings()).items()),
        part("Made with", None, _made_with(provenance)),
    ]


def step_of(model: ModelFile) -> int:
    """Return the optimizer step at which the model file was written."""
    return model.provenance.get("step", model.settings.train.steps)


def local_paths(model: ModelFile) -> list[str]:
    """Return the paths on a disk or in a bucket that a model's settings and datasets name."""
    settings, recorded = model.settings, model.provenance
    datasets = [each["settings"] for each in recorded.get("datasets", {}).values()]
    sources = [entry for each in datasets for entry in listed_sources(each["source"])]
    sources += [each[key] for each in datasets for key in LIST_KEYS if isinstance(each.get(key), str)]
    urdfs = [each.get("actions", {}).get("urdf") or {} for each in datasets]
    sources += [urdf["file"] for urdf in urdfs if "file" in urdf]
    named = [settings.init_from, *map(settings.statistics_file, settings.datasets), *sources]
    named += [
        text
        for text in settings.model.pretrained_parts().input_files().values()
        if text in recorded.get("files", [text])
    ]
    return [text for text in named if text and (local_source(text) or scheme_of(text) in BUCKET_SCHEMES)]


def _model(model: ModelFile) -> Iterator[tuple[str, Any]]:
    provenance, steps = model.provenance, model.settings.train.steps
    yield "model", model.settings.model.label
    yield "numbers in the weights", f"{sum(each.numel() for each in model.state_dict.values()):,}"
    snapshot = ", a snapshot" if step_of(model) < steps else ""
    yield "step", f"{step_of(model):,} of {steps:,}{snapshot}"
    yield "served weights", "the moving average" if model.ema else "the last step's"
    yield "run", provenance.get("run")
    yield "training", provenance.get("fingerprint")
    yield "date", provenance.get("date", _UNKNOWN)
    commit = provenance.get("git_commit", _UNKNOWN) or "none: the project was in no repository"
    if provenance.get("git_modified"):
        commit += ", with changes that were not committed"
    yield "git commit", commit


def _dataset(robot: Robot, provenance: Mapping[str, Any], with_folders: bool) -> Iterator[tuple[str, Any]]:
    known = provenance.get("datasets", {}).get(robot.name)
    sources = listed_sources(known["settings"]["source"] if known else _UNKNOWN)
    yield from (("source", entry) for entry in sources)
    yield "generated", "yes: it is not a recording of a real robot" if robot.generated else None
    if known:
        yield "format", known["format"]
        yield "revision", known["revision"]
        is_local = any(map(local_source, sources))
        yield "hash of the source's files", known["source_hash"] if is_local else None
        for what in ("states and actions", "frames"):
            yield f"hash of the {what}", provenance["inputs"][f"the {what} of {robot.name}"]
        yield "frames", f"{known['frames']:,}"
        yield "episodes trained on", _episodes(known["trained_on"])
    yield "episodes held out", _episodes(provenance.get("held_out_episodes", {}).get(robot.name, ()))
    if known:
        chosen, skipped = known["settings"]["episodes"], known["skipped"]
        left_out = [f"all but {_entries(chosen['include'])}"] if chosen["include"] is not None else []
        left_out += [f"{_entries(chosen['exclude'])} by the config"] if chosen["exclude"] else []
        left_out += ["those marked as failed"] if chosen.get("exclude_failed") else []
        left_out += [f"{_episodes(skipped)} as damaged"] if skipped else []
        yield "episodes left out", "; ".join(left_out) or "none"
        if with_folders:  # the messages hold paths
            yield from ((f"damage in {id}", fault) for id, fault in list(skipped.items())[:_MOST_NAMED])
    yield "frames a second", f"{robot.fps:g}"
    yield "tasks", _some(robot.tasks, " | ") or None
    for camera, (height, width) in robot.cameras.items():
        yield "camera", f"{camera}: {robot.role(camera)}, stored {height} high and {width} wide"
    yield "state", _joints(robot.state_dim, robot.state_names)
    yield "action", _joints(robot.action_dim, robot.action_names)
    shown = {"actions": robot.actions.model_dump(mode="json")}
    if isinstance(urdf := robot.actions.urdf, Kinematics):
        shown["actions"]["urdf"] = {
            arm.side: ", ".join(each.name for each in arm.joints) for arm in urdf.arms
        }
    if known:
        others = ("source", "episodes", "actions", "conversion_jobs")
        shown |= {key: value for key, value in known["settings"].items() if key not in others}
    yield from flatten(shown).items()


def _made_with(provenance: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    keys = (
        "packages",
        "python",
        "platform",
        "device",
        "ranks",
        "threads",
        "precision",
        "seed",
        "compilation",
    )
    yield from flatten({key: provenance.get(key) for key in keys}).items()
    for what, digest in provenance.get("inputs", {}).items():
        if not what.startswith(("the states and actions of ", "the frames of ")):
            yield "hash of an input", f"{what}: {digest}"
    processes = provenance.get("attempts", [])
    if len(processes) < 2:
        return
    for each in processes:
        machine = f"{each['ranks']} x {each['device']}, {counted(each['threads'], 'thread')}"
        yield (
            f"from step {each['from_step']:,}",
            f"{each['started']}, {machine}, commit {each['git_commit'] or 'none'}",
        )


def _entries(entries: Sequence[str]) -> str:
    """List a setting's episode entries, with a count unless one is a range or a wildcard."""
    return _some(entries, ", ") if any(re.search(r"[-*]", each) for each in entries) else _episodes(entries)


def _episodes(ids: Iterable[str]) -> str:
    """Count episodes and list their ids, with consecutive numbers as ranges."""
    ordered = sorted(ids, key=natural_key)
    runs: list[list[str]] = []
    for id in ordered:
        if runs and re.fullmatch("0|[1-9][0-9]*", runs[-1][-1]) and id == str(int(runs[-1][-1]) + 1):
            runs[-1].append(id)
        else:
            runs.append([id])
    named = _some([", ".join(run) if len(run) < 3 else f"{run[0]}-{run[-1]}" for run in runs], ", ")
    return f"{len(ordered):,} ({named})" if ordered else "none"


def _some(texts: Iterable[str], separator: str) -> str:
    listed = list(texts)
    more = f" and {len(listed) - _MOST_NAMED:,} more" if len(listed) > _MOST_NAMED else ""
    return separator.join(listed[:_MOST_NAMED]) + more


def _joints(width: int, names: Iterable[str] | None) -> str:
    return counted(width, "dimension") + (f": {_some(names, ', ')}" if names else "")
