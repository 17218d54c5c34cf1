"""Recordings with smooth motion and named joints, and the commands' output for them."""

import json
import re
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO

import h5py
import numpy as np
import yaml

from egopipe.cli import main
from tests.support.lerobot import edit_features, edit_tables, write_lerobot


def wave(seed, frames, width):
    """Return positions in which each joint swings between -1 and 1 at its own speed."""
    random = np.random.default_rng(seed)
    speeds, phases = random.uniform(0.05, 0.1, width), random.uniform(0, 6, width)
    return np.sin(speeds * np.arange(frames)[:, None] + phases).astype(np.float32)


def following(positions):
    """Return the state and the action of a robot that reaches each target one row later."""
    return positions[:-1], positions[1:]


def mirrored(rows):
    """Exchange the two arms, and negate the joints of each that ACT++ does."""
    arm = rows.shape[1] // 2
    return np.roll(rows, arm, axis=1) * np.resize(np.float32([-1, 1, 1, -1, 1, -1, 1]), rows.shape[1])


def write_motions(root, episodes, state_names, action_names=None, cameras=(), version="v3.0", **options):
    """Write a LeRobot dataset of (state, action) pairs. Its cameras show coded frames."""
    write_lerobot(root, [len(state) for state, _ in episodes], version, cameras, **options)
    keys = ("observation.state", "action")

    def fill(columns):
        places = list(zip(columns["episode_index"], columns["frame_index"], strict=True))
        for side, key in enumerate(keys):
            columns[key] = [np.float32(episodes[episode][side][frame]) for episode, frame in places]

    edit_tables(root, fill)
    for key, names in zip(keys, (state_names, action_names or state_names), strict=True):
        edit_features(root, {key: {"dtype": "float32", "shape": [len(names)], "names": list(names)}})
    return root


def write_demos(path, demos, **attributes):
    """Write a file as robomimic and Isaac Lab do. In a demo, a key that begins with @ is an attribute."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        file.create_group("data").attrs.update(attributes)
        for number, demo in enumerate(demos):
            group = file.create_group(f"data/demo_{number}")
            for key, value in demo.items():
                (group.attrs if key.startswith("@") else group)[key.lstrip("@")] = value
    return path


def said_by(command, source, settings=None, status=0):
    """Runs inspect, convert or normstats on a source with these settings, and returns all that it printed."""
    folder = (source[0] if isinstance(source, list) else source).parent
    entry = {"source": source, **(settings or {})}
    (folder / "said.json").write_text(json.dumps({"datasets": {"d": entry}}, default=str))
    where = ["--config", str(folder / "said.json"), "--results", str(folder / "results")]
    with redirect_stdout(printed := StringIO()), redirect_stderr(printed):
        try:
            main([command, "--dataset", "d", *where])
        except SystemExit as exited:
            assert exited.code == status, printed.getvalue()
    return printed.getvalue()


def warnings_on(source, settings=None):
    """Return the warnings of `inspect`, whose last line must count them."""
    lines = said_by("inspect", source, settings).splitlines()
    found = [line.removeprefix("Warning: ") for line in lines if line.startswith("Warning: ")]
    counted = {0: "No faults found.", 1: "the warning above"}.get(len(found))
    assert (counted or f"the {len(found)} warnings above") in lines[-1], lines
    return found


def notes_on(source, settings=None):
    """Return the notes of `inspect`, which must find nothing that stops training."""
    printed = said_by("inspect", source, settings)
    assert printed.endswith("No faults found.\n"), printed
    return re.findall(r"^  Note +(.*)$", printed, re.MULTILINE)


def remedy_in(text, key):
    """Parse the setting that a message offers between backticks, as a user would paste it."""
    return yaml.safe_load(re.search(rf"`({key}: [^`]+)`", text)[1])
