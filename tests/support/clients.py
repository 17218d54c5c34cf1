"""Stepping the client in lockstep with its server, so that no test depends on the clock."""

from concurrent.futures import wait

import numpy as np

from egopipe_client import Client


def patient(url, **options):
    """Return a client so slow that the first answer takes one tick, and no action is ever outdated.

    It plays what the server plans, asks every third tick, and sends all that is left of a chunk.
    """
    unlimited = {"max_step": np.inf, "hold": "last", "execute": 3, "fade": 99, "pace": False}
    return Client(url, **{"fps": 0.01, "timeout": 30, "chunking": "guided"} | unlimited | options)


def at(tick):
    return {"state": [tick, 0], "images": {"front": np.full((8, 8, 3), 50 + tick, np.uint8)}}


def answered(client):
    if client._episode.pending:
        assert wait([client._episode.pending], 30).done


def stepped(client, ticks, see=at):
    """Step the client and return its actions. Each request is answered before the next tick."""
    actions = []
    for tick in ticks:
        actions.append(client.step(see(tick)).tolist())
        answered(client)
    return actions
