"""Reads one bag as an episode."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import repeat
from pathlib import Path

import numpy as np

from egopipe.actions.quaternions import without_flips
from egopipe.base.errors import InputError
from egopipe.base.hashes import FileDigests, fingerprint
from egopipe.config.datasets import ReadSettings
from egopipe.data.sources.episode import Camera, Footage, Frame, Table
from egopipe.data.sources.formats.bags import METADATA, images
from egopipe.data.sources.formats.bags.scan import Scan, Topics, scan
from egopipe.data.sources.formats.bags.storage import Bag
from egopipe.data.sources.io.images import LOSSLESS
from egopipe.data.sources.io.recent import RecentCache


@dataclass(frozen=True)
class BagEpisode:
    id: str
    bag: Bag
    topics: Topics
    settings: ReadSettings
    scans: RecentCache[Scan]

    @property
    def file(self) -> Path:
        return self.bag.files[-1]

    def scan(self) -> Scan:
        if not self.topics.aligned:
            raise InputError(f"No topic of {self.bag.path} is chosen. Set `cameras`, `state` or `action`.")
        return self.scans.get(self.id, lambda: scan(self.bag, self.topics, self.settings.fps))

    def table(self) -> Table:
        """Returns the rows. The state's quaternions keep their signs, since a robot will send them so."""
        table = self.scan().table
        if table.action is None:
            return table
        return replace(table, action=without_flips(table.action, table.action_names))

    def cameras(self) -> Mapping[str, Camera]:
        return {name: _BagCamera(self, topic) for name, topic in self.topics.cameras.items()}


@dataclass(frozen=True)
class _BagCamera:
    episode: BagEpisode
    topic: str

    def probe(self, digests: FileDigests) -> Footage:
        scanned = self.episode.scan()
        camera = scanned.frames_by_topic[self.topic]
        content = [digests.of_file(file) for file in self.files() if file.name != METADATA]
        digest = fingerprint([content, self.topic, camera.messages.tolist(), self._is_bgr])
        is_lossless = camera.header[2] in ("raw", *LOSSLESS)
        return Footage(
            *camera.header, is_lossless, digest if all(content) else "", scanned.table.skews[self.topic]
        )

    def frames(self) -> Iterator[Frame]:
        bag, uses = (
            self.episode.bag,
            np.bincount(self.episode.scan().frames_by_topic[self.topic].messages).tolist(),
        )
        with bag.opened() as opened:
            messages = opened.messages([self.topic])
            for number, count in enumerate(uses):
                if (found := next(messages, None)) is None:
                    raise InputError(f"{bag.path} changed during conversion. Run the command again.")
                if count:
                    where = f"Message {number} on {self.topic} in {bag.path}"
                    yield from repeat(images.frame_of(found[2], where, self._is_bgr), count)

    def files(self) -> tuple[Path, ...]:
        return self.episode.bag.files

    @property
    def _is_bgr(self) -> bool:
        return self.episode.settings.color_order == "bgr"
