"""Stock LeRobot reads what egopipe's writer wrote."""

import numpy as np

from egopipe.data.lerobot_files.videos import LOSSLESS
from egopipe.data.lerobot_files.writer import DatasetWriter, Episode


def test_lerobot_loads_every_frame_and_its_statistics(tmp_path):
    from lerobot.datasets import LeRobotDataset

    random = np.random.default_rng(0)
    frames, actions = random.integers(0, 256, (3, 40, 9, 11, 3), np.uint8), random.random((3, 40, 2), "f")
    helped, tasks = random.random((3, 40)) < 0.3, ["push", "pull", "push"]
    for numbers in [0, 1], [2]:
        with DatasetWriter(tmp_path / "out", 30.0, {"action": ["x", "y"]}) as writer:
            episodes = []
            for n in numbers:
                encoder = writer.encoder(9, 11, LOSSLESS)
                for frame in frames[n]:
                    encoder.add(frame)
                columns = {"action": actions[n], "intervention": helped[n]}
                videos = {"observation.images.top": encoder.close()}
                episodes.append(Episode(columns, [tasks[n]] * 40, videos, {"success": [None, None, True][n]}))
            writer.add(episodes)

    dataset = LeRobotDataset("me/attempts", tmp_path / "out", video_backend="pyav")
    assert (len(dataset), dataset.features["action"]["names"]) == (120, ["x", "y"])
    for index in 0, 39, 40, 77, 119:
        row, place = dataset[index], divmod(index, 40)
        assert (row["task"], bool(row["intervention"])) == (tasks[place[0]], helped[place])
        np.testing.assert_array_equal(row["action"], actions[place])
        pixels = row["observation.images.top"].permute(1, 2, 0) * 255
        np.testing.assert_array_equal(pixels.round(), frames[place])
    stats = dataset.meta.stats
    np.testing.assert_allclose(stats["action"]["q99"], np.quantile(actions, 0.99, axis=(0, 1)), rtol=1e-6)
    np.testing.assert_allclose(stats["observation.images.top"]["std"].ravel(), frames.std() / 255, atol=0.02)
