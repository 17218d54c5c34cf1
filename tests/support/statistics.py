"""Plain float64 references for action chunks and their statistics."""

import h5py
import numpy as np
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from egopipe.actions import ActionSpace
from egopipe.config.actions import ActionSettings


def space_of(state_dim, action_dim, **settings):
    return ActionSpace(ActionSettings(**settings), state_dim, action_dim)


def plain_chunks(state, action, horizon, delta=()):
    """Build the (T, horizon, A) action chunks, one frame and one step at a time."""
    last = len(action) - 1
    chunks = np.array([[action[min(t + step, last)] for step in range(horizon)] for t in range(len(action))])
    for dimension in delta:
        chunks[:, :, dimension] -= state[:, None, dimension]
    return chunks


def assert_describes(summary, values):
    """Assert that `summary` has NumPy's statistics of `values`, reduced along their first axis."""
    values = np.asarray(values, np.float64)
    assert summary.count == len(values)
    np.testing.assert_array_equal([summary.min, summary.max], [values.min(axis=0), values.max(axis=0)])
    np.testing.assert_array_equal([summary.q01, summary.q99], np.quantile(values, [0.01, 0.99], axis=0))
    np.testing.assert_allclose(summary.std, values.std(axis=0), rtol=1e-9)
    # A mean that cancels to nothing has no relative error to speak of.
    allowed = 1e-9 * np.abs(values.mean(axis=0)) + 1e-14 * values.std(axis=0)
    assert (np.abs(summary.mean - values.mean(axis=0)) <= allowed).all()


def assert_pooled(stats, episodes, horizon, delta=()):
    chunks = np.concatenate([plain_chunks(state, action, horizon, delta) for state, action in episodes])
    assert_describes(stats.actions, chunks.reshape(-1, chunks.shape[-1]))
    assert_describes(stats.state, np.concatenate([state for state, _ in episodes]))


def random_tables(lengths, width=3, seed=0):
    rng = np.random.default_rng(seed)
    return [tuple(rng.normal(size=(2, length, width)).astype(np.float32)) for length in lengths]


def random_poses(rng, *shape):
    """Return random poses. The last of `shape` is the number of poses that lie side by side."""
    poses = rng.normal(size=(*shape, 7))
    poses[..., 3:] /= np.linalg.norm(poses[..., 3:], axis=-1, keepdims=True)
    return poses.reshape(*shape[:-1], -1).astype(np.float32)


def write_tables(folder, episodes):
    """Write ALOHA files without cameras."""
    folder.mkdir(parents=True, exist_ok=True)
    for number, (state, action) in enumerate(episodes):
        with h5py.File(folder / f"episode_{number}.hdf5", "w") as file:
            file["observations/qpos"], file["action"] = state, action
    return folder


def any_episodes():
    """Return a strategy for a few episodes, each a state and an action of any finite floats."""
    shapes = st.tuples(st.just(2), st.integers(1, 70), st.just(3))
    episode = arrays(np.float32, shapes, elements=st.floats(-(2.0**120), 2.0**120, width=32))
    return st.lists(episode, min_size=1, max_size=4)
