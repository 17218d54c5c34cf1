"""A person's recording in EgoDex's layout, made from known poses of the camera and the palms."""

import h5py
import numpy as np
from scipy.spatial.transform import Rotation

from tests.support.coded import write_video
from tests.support.poses import matrices, somewhere

HEIGHT, WIDTH = 72, 128
FX, FY, CX, CY = 80, 70, 60, 40
# A right hand, palm down, in its own frame: x right, y down, z forward. The first four have their mean at 0.
_RIGHT_HAND = {
    "Hand": (0, 0, -0.06),
    "IndexFingerKnuckle": (-0.02, 0, 0.02),
    "MiddleFingerKnuckle": (0, 0, 0.025),
    "RingFingerKnuckle": (0.02, 0, 0.015),
    "LittleFingerKnuckle": (0.04, 0, 0.005),
    "IndexFingerTip": (-0.02, 0.03, 0.09),
}


def swaying(seed, frames, middle, reach, turn):
    """Return (frames, 4, 4) poses that swing by `reach` metres and `turn` radians around `middle`."""
    phases, times = np.random.default_rng(seed).uniform(0, 6, (2, 3)), np.arange(frames)[:, None]
    position, angles = np.sin(times / 4 + phases[:, None])
    return matrices(middle + reach * position, Rotation.from_rotvec(turn * angles))


class Person:
    """The truth of one episode: `head` and `palms` in its own world frame, and `gaps` between fingertips."""

    def __init__(self, seed, frames=12, reaches=(0.05, 0.05)):
        self.frames, world = frames, somewhere(seed)
        self.head = world @ swaying([seed, 0], frames, 0, 0.02, 0.04)
        self.palms = {
            side: world @ swaying([seed, len(side)], frames, (across, 0, 0.6), reach, 1.2)
            for side, across, reach in zip(("left", "right"), (-0.1, 0.1), reaches, strict=True)
        }
        self.gaps = np.linspace(0.12, 0.01, frames)

    def pixels(self, side, seen_at, frames):
        """Return where the camera of the frame `seen_at` sees a palm's poses of `frames`, as (x, y)."""
        x, y, z, _ = (np.linalg.inv(self.head[seen_at]) @ self.palms[side][frames])[..., 3].T
        return np.stack([FX * x / z + CX, FY * y / z + CY], axis=-1)

    def images(self):
        """Return black frames with a white spot on the right palm."""
        rows, columns = np.mgrid[:HEIGHT, :WIDTH]
        spots = (self.pixels("right", frame, frame) for frame in range(self.frames))
        greys = [255 * np.exp(-((columns - x) ** 2 + (rows - y) ** 2) / 12) for x, y in spots]
        return [np.uint8(grey)[..., None].repeat(3, axis=2) for grey in greys]

    def joints(self):
        """Return each joint's poses. Their own axes are random, since a reader must not rely on them."""
        found = {"camera": self.head}
        for side, palm in self.palms.items():
            thumb = np.subtract(_RIGHT_HAND["IndexFingerTip"], np.outer(self.gaps, (0.6, -0.8, 0)))
            for number, (name, place) in enumerate({**_RIGHT_HAND, "ThumbTip": thumb}.items()):
                mirrored = np.broadcast_to(place, (self.frames, 3)) * (-1 if side == "left" else 1, 1, 1)
                found[side + name] = palm @ matrices(mirrored, Rotation.random(self.frames, number))
        return found


def write_egodex(file, person, arrays=None, fps=30, **attributes):
    """Write `file` and its video. `arrays` replaces arrays by their paths, or removes them with None."""
    write_video(file.with_suffix(".mp4"), person.images(), fps)
    joints = person.joints()
    content = {f"transforms/{name}": poses for name, poses in joints.items()}
    content |= {f"confidences/{name}": np.full(person.frames, 0.9) for name in joints if name != "camera"}
    content["camera/intrinsic"] = [[FX, 0, CX], [0, FY, CY], [0, 0, 1]]
    with h5py.File(file, "w") as root:
        for key, values in (content | (arrays or {})).items():
            if values is not None:
                root[key] = np.float32(values)
        root.attrs.update({"llm_type": "reset", "llm_description": "Stack the cups."} | attributes)
    return person
