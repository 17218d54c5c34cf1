"""Starting MuJoCo's renderer without a display."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from egopipe.base.errors import EgopipeError, InputError


def choose_backend() -> None:
    """Choose MuJoCo's OpenGL backend unless the user has. MuJoCo reads the choice when it is imported."""
    os.environ.setdefault("MUJOCO_GL", "egl" if sys.platform == "linux" else "glfw")


@contextmanager
def starting_renderer(name: str) -> Iterator[None]:
    """Turn a backend's failure, of whatever type, into a message that says what to install."""
    try:
        yield
    except (EgopipeError, TypeError):  # the latter is a mistake in the options
        raise
    except Exception as error:
        raise InputError(
            f"{name} cannot render with MUJOCO_GL={os.environ['MUJOCO_GL']}: {error} Install an EGL driver "
            "(libegl1, libegl-mesa0 and libgl1-mesa-dri on Debian), or install libosmesa6 and set "
            "MUJOCO_GL=osmesa."
        ) from None
