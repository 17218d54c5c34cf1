"""Draw time series for the pages that write their own SVG, in a box of 100 by 100."""

import numpy as np


def polyline(values: np.ndarray, last_frame: int, low: float, high: float, buckets: int) -> str:
    """Return the points of an SVG polyline, thinned to `buckets` intervals.

    Each interval keeps its lowest and highest value, so that no spike is hidden.
    """
    step = -(-len(values) // buckets)
    rows = np.pad(values, (0, -len(values) % step), "edge").reshape(-1, step)
    starts = np.arange(0, len(values), step)
    frames = np.union1d(starts + rows.argmin(axis=1), starts + rows.argmax(axis=1))
    heights = (values[frames] - low) / (high - low) if high > low else np.full(len(frames), 0.5)
    across, down = (100 * frames / last_frame).tolist(), (100 - 100 * heights).tolist()
    return " ".join(f"{x:.2f},{y:.1f}" for x, y in zip(across, down, strict=True))


def range_text(low: float, high: float) -> str:
    """Describe a range of values, for a plot's label."""
    return f"{low:.4g} to {high:.4g}" if low < high else f"constant at {low:.4g}"
