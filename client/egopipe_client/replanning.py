"""How often a policy looks again, for the client, `rollout` and the exports alike.

`egopipe/base/replanning.py` is a link to this file, so it imports neither package.
"""

# The number matters more than the time or the share of a chunk. Push-T's protocol plays 8 of 16 at 10 Hz,
# and in Meta-World, at 80 Hz, 8 of 32 succeed far more often than 16.
USUAL_EXECUTE = 8


def default_execute(horizon: int, chunking: str = "plain", delay: int = 0) -> int:
    """Return how many actions of a chunk are played before the next observation.

    Real-time chunking ties each chunk to the one before, so it plays at most a quarter. A robot has one
    request under way at a time, so none can follow sooner than `delay` ticks after the last.
    """
    most = horizon - delay if chunking == "plain" else horizon // 4
    return max(1, delay, min(USUAL_EXECUTE, most))
