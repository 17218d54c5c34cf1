"""The entry under `datasets` that `init` derives from one source."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from egopipe.actions import ActionSpace
from egopipe.base import console
from egopipe.base.hashes import FileDigests
from egopipe.base.machine import usable_cores
from egopipe.base.text import counted
from egopipe.commands.inspect import table_findings
from egopipe.config.actions import ActionSettings
from egopipe.config.datasets import DatasetConfig, spelled_out
from egopipe.config.urdf import UrdfSettings
from egopipe.data.checks.examine import announce
from egopipe.data.checks.observations import PUSHT_AGENT, is_pusht
from egopipe.data.proposal import CHECK, Choice, propose_actions
from egopipe.data.sources.opening import checked_table, open_source
from egopipe.data.step_proposal import propose_steps
from egopipe.layout import SIM_SOURCE, Layout, local_source, portable_source
from egopipe.models.compact.settings import USUAL_SIDE
from egopipe.sim import registry
from egopipe.stages.convert.cropped_out import proposal_hash
from egopipe.stages.convert.crops import propose_for_source
from egopipe.stages.convert.survey import Surveyed, refusal, survey

_MOST_EPISODES = 200  # of those in which a robot's steps are measured

Tree = Mapping[str, "Choice | Tree"]


@dataclass
class FirstDataset:
    """One source, and the keys that suit it."""

    name: str
    source: str
    format: str
    found: str  # a sentence on what it holds
    episodes: Sequence[Surveyed]  # the sound ones
    keys: dict[str, "Choice | Tree"]
    actions: ActionSettings | None = None  # None if it has none

    @property
    def frames(self) -> int:
        return sum(each.length for each in self.episodes)

    @property
    def sides(self) -> list[str]:
        """The hands or arms, if the actions are their moves."""
        if not (self.actions and self.actions.relative):
            return []
        first = checked_table(self.episodes[0].episode)
        state_dim, action_dim = self.episodes[0].widths
        space = ActionSpace(self.actions, state_dim, action_dim, first.state_names, first.action_names)
        return list(dict.fromkeys(name.split("_")[0] for name in space.names(None, first.action_names)[1]))

    @property
    def is_of_people(self) -> bool:
        return self.actions is not None and self.actions.convention == "egocentric"

    def choose_actions(self, chosen: Mapping[str, Choice], settings: ActionSettings) -> None:
        """Set the `actions`, which validate as `settings`, and the keys that follow from them."""
        self.keys["actions"], self.actions = chosen, settings
        if guesses := [key for key, choice in chosen.items() if choice.reason.startswith(CHECK)]:
            self.keys["guessed"] = Choice(
                [settings.guess_entry("urdf.unit" if key == "urdf" else key) for key in guesses],
                "training beside people stops until these are changed or accepted",
            )
        if settings.delta or settings.convention == "relative_pose":
            per_step = Choice(True, "moves grow along a chunk, so each step has its own scale")
            self.keys["stats"] = {"per_step": per_step}

    def line_up_steps(self) -> None:
        """Choose moves that people share, if the actions are displacements of a hand."""
        if not self.actions or self.actions.convention != "none" or self.actions.delta:
            return
        sample = self.episodes[:: 1 + len(self.episodes) // _MOST_EPISODES]
        if chosen := propose_steps([checked_table(each.episode) for each in sample]):
            self.choose_actions(chosen, ActionSettings(**{key: each.value for key, each in chosen.items()}))


def first_dataset(source: str, folder: Path, urdf: UrdfSettings | None) -> FirstDataset:
    """Survey a source, warn of its faults, and choose its settings. People have no use for the `urdf`."""
    source = spelled_out(source)
    layout = Layout(folder / "results")
    opened = open_source(source, DatasetConfig(source=source), layout)
    if has_block := is_pusht(opened.state_columns, opened.left_out):
        opened = open_source(source, DatasetConfig(source=source, state=(PUSHT_AGENT,)), layout)
    sound, faults = survey(opened, FileDigests(), usable_cores())
    if not sound:
        raise refusal(faults, len(opened.episodes))
    state_dim, action_dim = sound[0].widths
    cameras = {camera for episode in sound for camera in episode.footage}
    kind = "A simulated stand-in for people" if registry.is_of_people(source) else opened.format
    found = (
        f"{kind}: {counted(len(opened.episodes), 'episode')}, {counted(len(cameras), 'camera')}, "
        f"{state_dim} state and {action_dim} action dimensions."
    )
    console.notice(found)

    keys: dict[str, Choice | Tree] = {"source": Choice(portable_source(source, folder))}
    if has_block:
        keys["state"] = Choice([PUSHT_AGENT], "Push-T's agent; the rest is the block's pose")
    if faults:
        console.warn(f"{refusal(faults, len(opened.episodes))}\nThe config excludes these episodes.")
        damaged = sorted({fault.episode for fault in faults})
        keys["episodes"] = Choice({"exclude": damaged}, "damaged: `egopipe inspect` says how")
    dataset = FirstDataset(_dataset_name(source), source, opened.format, found, sound, keys)
    if not action_dim:
        return dataset

    actions = propose_actions(((each.episode.id, checked_table(each.episode)) for each in sound), urdf)
    settings = DatasetConfig.model_validate(
        {"source": source, "actions": {key: choice.value for key, choice in actions.items()}}
    )
    announce(table_findings(opened, sound, settings, not faults), accept=())
    if cameras:
        keys["images"] = _images(sound, settings)
    if chosen := actions.get("urdf"):
        file = portable_source(chosen.value["file"], folder)
        actions["urdf"] = chosen._replace(value=chosen.value | {"file": file})
    dataset.choose_actions(actions, settings.actions)
    return dataset


def _images(sound: Sequence[Surveyed], settings: DatasetConfig) -> Tree:
    crops = propose_for_source(sound, settings, usable_cores())
    size = Choice(USUAL_SIDE, "what compact reads; for tiny objects, raise it and model.image_size")
    if not crops:
        whole = Choice(None, "no camera is fixed with all that changes in a part of its frames")
        return {"crop": whole, "size": size}
    return {
        "crop": Choice(
            {camera: list(edges) for camera, edges in crops.items()},
            "left, top, right, bottom around all that changes; the dataset's page shows it",
        ),
        "proposed": Choice(
            [proposal_hash(edges, camera, sound) for camera, edges in crops.items()],
            "recordings that you add are checked against that crop, unless you edit it",
        ),
        "size": size,
    }


def _dataset_name(source: str) -> str:
    if registry.is_of_people(source):
        return "stand_in_people"
    if source.startswith(SIM_SOURCE):
        source = source.partition("?")[0]
    path = local_source(source)
    last_part = path.resolve().stem if path else re.split(r"[/:]", source.partition("@")[0].rstrip("/"))[-1]
    return re.sub(r"[^\w-]+", "_", last_part).strip("_-")[:60] or "recordings"
