"""The edits of a dataset that only `serve` and the plug-in make."""

from dataclasses import replace

import pytest

from egopipe.models.pi05.sizes import SIZES
from egopipe.policy.model_file import read_model_file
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


@pytest.mark.usefixtures("no_report")
def test_openpi_gets_no_sharper_frames_than_training_did(project):
    def export(size, target, status):
        options = ["--run=pi05", "--nonstandard", f"--set=datasets.coded.images.size={size}"]
        options += ["--set=runs.pi05.train.steps=1", f"--format={target}", f"--out={target}{size}"]
        return " ".join(project.say("export", *options, status=status).split())

    (robot,) = read_model_file(project.root / "results/pi05/model.ckpt").robots
    recorded = max(map(max, robot.cameras.values()))
    with pytest.MonkeyPatch.context() as patch:
        tiny = SIZES["tiny"]
        patch.setitem(SIZES, "tiny", replace(tiny, vision=replace(tiny.vision, image=2 * recorded)))
        export(recorded, "openpi", 0)
        assert f"images.size to {2 * recorded}" in export(recorded // 2, "openpi", 2)
