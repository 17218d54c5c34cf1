"""What `export --dataset` refuses: data that LeRobot's format cannot hold, or would make look sound."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from egopipe.base.errors import InputError
from egopipe.base.text import some
from egopipe.commands.export.dataset_videos import Size
from egopipe.config.datasets import DatasetConfig
from egopipe.data.checks.examine import Checker
from egopipe.data.checks.finding import Finding, exclusion, keeping_settings, stop_texts, unaccepted, way_out
from egopipe.data.sources.episode import Source, Table
from egopipe.images import Crop
from egopipe.stages.convert.health import survey_warnings
from egopipe.stages.convert.survey import Surveyed


def examine(
    name: str, source: Source, config: DatasetConfig, valid: Sequence[Surveyed], tables: Mapping[str, Table]
) -> list[Finding]:
    """Return the findings on the recordings, or raise for those that stop an export.

    An export has even timestamps, one stated rate, RGB frames and one set of statistics. So nobody could find
    a reader's doubt in it, or episodes in other units. What the other findings are about, such as an idle
    start, stays in plain sight, and is for whoever trains to judge.
    """
    checker = Checker(config, source.left_out)
    for episode, table in tables.items():
        checker.add(episode, table)
    cameras = _cameras(valid)
    on_tables = checker.recording_findings(sorted(cameras), bool(cameras), is_split=False)
    hidden = [*map(Finding.of_warning, survey_warnings(source, valid)), *_absent_cameras(valid)]
    kinds = {each.kind for each in hidden} | {"other_units"}
    findings = keeping_settings([*hidden, *on_tables], config)
    if stops := unaccepted((each for each in findings if each.kind in kinds), config.accept):
        lines = "\n  ".join([f"{name} holds data that would spoil the export:", *stop_texts(stops)])
        raise InputError(f"{lines}\n{way_out(stops, config.accept, name)}")
    return findings


def _cameras(valid: Sequence[Surveyed]) -> list[str]:
    return list(dict.fromkeys(camera for each in valid for camera in each.footage))


def _absent_cameras(valid: Sequence[Surveyed]) -> Iterator[Finding]:
    """Yield a finding for each camera that some episodes lack. egopipe masks it there, but LeRobot cannot."""
    cameras = _cameras(valid)
    for camera in cameras:
        if lacking := [each.episode.id for each in valid if camera not in each.footage]:
            others = ", ".join(other for other in cameras if other != camera)
            text = (
                f"Camera {camera} would be black in the episodes that lack it, since LeRobot needs a frame "
                f"in each row. {exclusion(lacking)} leaves them out, and `cameras: [{others}]` the camera."
            )
            yield Finding(text, None, lacking, "black_camera", camera)


def frame_sizes(valid: Sequence[Surveyed]) -> dict[str, Size]:
    """Return each camera's frame size. Raise if it has several, since LeRobot stacks frames as they are."""
    sizes = {}
    for camera in _cameras(valid):
        own = {
            each.episode.id: (found.height, found.width)
            for each in valid
            if (found := each.footage.get(camera))
        }
        counts = Counter(own.values())
        sizes[camera] = counts.most_common(1)[0][0]
        if odd := [episode for episode, size in own.items() if size != sizes[camera]]:
            raise InputError(
                f"Camera {camera} has frames of several sizes ({some(f'{h}x{w}' for h, w in counts)}), and a "
                f"LeRobot dataset has one. Set {exclusion(odd)} and export those apart, or leave the camera "
                "out with `cameras`."
            )
    return sizes


def earlier_crops(valid: Sequence[Surveyed]) -> dict[str, Crop]:
    """Return the crop of each camera that comes cropped, as in a recorded rollout. Raise if it varies."""
    crops = {name: found.crop for each in valid for name, found in each.footage.items() if found.crop}
    for camera, crop in crops.items():
        own = {each.episode.id: each.footage[camera].crop for each in valid if camera in each.footage}
        if odd := [episode for episode, other in own.items() if other != crop]:
            raise InputError(
                f"Camera {camera} shows only the crop {crop['edges']} in some episodes, and another view in "
                f"the rest. Set {exclusion(odd)} and export those apart."
            )
    return crops
