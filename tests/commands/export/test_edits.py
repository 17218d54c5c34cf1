"""The edits of a dataset that only `serve` and the plug-in make."""

import pytest

from tests.support.exports import export_file
from tests.support.models import make_robot, write_model


@pytest.mark.parametrize(
    ("intake", "named", "targets"),
    [
        ({"views": {"cam_high": [180, None]}}, "turn_cameras", ["openpi", "lerobot"]),
        ({"views": {"cam_high": [0, "horizontal"]}}, "flip_cameras", ["lerobot"]),
        ({"names": {"top": "cam_high"}}, "rename_cameras", ["lerobot"]),
        ({"state_width": 14, "state_kept": [*range(14)][::-1]}, "reorders", ["openpi", "lerobot"]),
        ({"state_width": 28, "state_kept": [*range(14, 28)]}, "selects", ["openpi"]),
    ],
)
def test_an_export_that_would_lose_an_edit_of_the_dataset_is_refused(
    tmp_path, capsys, intake, named, targets
):
    file = write_model(tmp_path / "model.ckpt", [make_robot(actions={"horizon": 4}, intake=intake)])
    for target in targets:
        export_file(file, target, "--nonstandard", status=2)
        assert named in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [file]
