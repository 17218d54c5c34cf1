"""Reading and writing the toy format, whose arrays are `state`, `action` and `frames`."""

import threading
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from egopipe import Footage, InputError, Source, Table

_LOADING = threading.Lock()  # under Python 3.11, np.load is not thread-safe


def write(path, state, action, frames):
    with path.open("wb") as file:
        np.savez(file, state=state, action=action, frames=frames)


def read(tree, settings):
    episodes = [ToyEpisode(id, tree.file(name), settings) for id, name in tree.by_id([".toy"]).items()]
    return Source("toy", episodes, state_columns=("state",), action_columns=("action",))


@dataclass
class ToyEpisode:
    """Both the episode and its one camera."""

    id: str
    file: Path
    settings: object

    def table(self):
        state, action = (self._array(name).astype(np.float32) for name in ("state", "action"))
        return Table(len(state), self.settings.fps or 10.0, state, action)

    def cameras(self):
        return {} if self.settings.cameras == () else {"eye": self}

    def probe(self, digests):
        count, height, width, _ = self._array("frames").shape
        if count != self.table().length:
            raise InputError(f"{self.file} has {count} frames, and not one for each row. Record it again.")
        return Footage(height, width, "raw", lossless=True, digest=digests.of_file(self.file))

    def frames(self):
        return iter(self._array("frames"))

    def files(self):
        return [self.file]

    def _array(self, name):
        with _LOADING, np.load(self.file, allow_pickle=False) as arrays:
            return arrays[name]
