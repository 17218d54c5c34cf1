"""A CUDA device that computes nothing, on which torch's real host code runs. docs/development.md has more."""

import ctypes
import os


def is_present():
    return "NULL_GPU" in os.environ


def variable(name):
    """One of the `null_` variables in device.c, whose `value` can be read and set."""
    return ctypes.c_long.in_dll(ctypes.CDLL("libcuda.so.1"), f"null_{name}")


def counts():
    names = ("launches", "recorded", "graphs", "copies", "syncs", "sent_bytes")
    return {name: variable(name).value for name in names}


def counted(work):
    """What the device is asked to do during `work()`."""
    before = counts()
    work()
    return {name: count - before[name] for name, count in counts().items()}
