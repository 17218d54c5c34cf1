from fractions import Fraction

import av
import numpy as np
import pytest

from egopipe.data.sources.io.display import Display
from egopipe.data.sources.io.video_file import opened
from tests.support.formats import write_video
from tests.support.numbered import digests, read, shown

COLORS = np.array([[[200, 40, 40], [40, 180, 60]], [[50, 60, 210], [20, 20, 20]]])
# The shares of red and blue in luma, by the matrices' numbers in ITU-T H.273.
BT709, UNTAGGED, BT601, BT2020 = 1, 2, 6, 9
LUMA = {BT709: (0.2126, 0.0722), BT601: (0.299, 0.114), BT2020: (0.2627, 0.0593)}
PQ, HLG = 16, 18

needs_tag_writing = pytest.mark.skipif(
    not hasattr(av.VideoStream, "set_display_rotation"), reason="this PyAV cannot write rotation tags"
)


def patches(colors, height=32, width=48):
    rows, columns = np.arange(height) * len(colors) // height, np.arange(width) * colors.shape[1] // width
    return colors[rows][:, columns]


def yuv_frame(signal, matrix, full_range=False, bits=8):
    """R'G'B' from 0 to 1 as a 4:4:4 frame, by the textbook formulae."""
    red, blue = LUMA[matrix]
    luma = signal @ (red, 1 - red - blue, blue)
    chroma = [(signal[..., 2] - luma) / (2 - 2 * blue), (signal[..., 0] - luma) / (2 - 2 * red)]
    black, white, swing = (0, 255, 255) if full_range else (16, 235, 224)
    planes = [black + luma * (white - black), *(128 + swing * each for each in chroma)]
    frame = av.VideoFrame(*signal.shape[1::-1], "yuv444p" if bits == 8 else f"yuv444p{bits}le")
    for plane, values in zip(frame.planes, planes, strict=True):
        rows = np.zeros(
            (frame.height, plane.line_size // (1 if bits == 8 else 2)), "u1" if bits == 8 else "<u2"
        )
        rows[:, : frame.width] = np.rint(values * 2 ** (bits - 8))
        plane.update(rows.tobytes())
    return frame


def tagged(**tags):
    def prepare(stream):
        stream.codec_context.options = {"qp": "0"}  # lossless
        for name, value in tags.items():
            setattr(stream.codec_context, name, value)

    return prepare


def first_frame(path):
    return shown(read(path).episodes[0].cameras()["video"])[0]


def centres(pixels, rows=2, columns=2):
    height, width = pixels.shape[:2]
    return pixels[height // rows // 2 :: height // rows, width // columns // 2 :: width // columns].astype(
        int
    )


@needs_tag_writing
@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("quarters", range(4))
def test_all_eight_orientations(tmp_path, quarters, mirrored):
    def prepare(stream):
        stream.set_display_rotation(90 * quarters, hflip=mirrored)
        tagged(colorspace=BT709, color_range=2)(stream)

    frame = yuv_frame(patches(COLORS) / 255, BT709, full_range=True)
    pixels = first_frame(write_video(tmp_path / "a.mp4", [frame], prepare=prepare))
    assert pixels.shape[:2] == ((48, 32) if quarters % 2 else (32, 48))
    assert np.abs(centres(pixels) - np.rot90(COLORS, quarters)[:, :: -1 if mirrored else 1]).max() <= 3


@needs_tag_writing
def test_a_new_rotation_tag_is_new_content(tmp_path):
    frames = [patches(COLORS).astype("u1")]
    write_video(tmp_path / "a.mp4", frames)
    write_video(tmp_path / "b.mp4", frames, prepare=lambda stream: stream.set_display_rotation(180))
    upright, turned = read(tmp_path).episodes
    assert digests(upright) != digests(turned)


@pytest.mark.parametrize("bits", [8, 10])
@pytest.mark.parametrize("full_range", [False, True])
@pytest.mark.parametrize("matrix", LUMA)
def test_range_matrix_depth_and_odd_sizes(tmp_path, matrix, full_range, bits):
    frame = yuv_frame(patches(COLORS, 33, 47) / 255, matrix, full_range, bits)
    tags = tagged(colorspace=matrix, color_range=2 if full_range else 1)
    pixels = first_frame(write_video(tmp_path / "a.mkv", [frame], prepare=tags))
    assert pixels.shape == (33, 47, 3) and np.abs(centres(pixels) - COLORS).max() <= 3


@pytest.mark.parametrize(("width", "matrix"), [(640, BT601), (1280, BT709)])
def test_an_untagged_matrix_goes_by_size(tmp_path, width, matrix):
    frame = yuv_frame(patches(COLORS, 16, width) / 255, matrix)
    assert np.abs(centres(first_frame(write_video(tmp_path / "a.mp4", [frame]))) - COLORS).max() <= 3


def test_wide_pixels_are_stretched_and_any_size_can_be_asked_for(tmp_path):
    frame = yuv_frame(patches(COLORS) / 255, BT601)
    path = write_video(tmp_path / "a.mp4", [frame], prepare=tagged(sample_aspect_ratio=Fraction(3, 2)))
    assert first_frame(path).shape == (32, 72, 3)
    with opened(path) as (container, stream):
        decoded = next(container.decode(stream))
        small = Display(stream, decoded).rgb(decoded, (16, 20))
    assert small.shape == (16, 20, 3) and np.abs(centres(small) - COLORS).max() <= 3


def pq_signal(nits):
    power = (nits / 10_000) ** 0.1593017578125
    return ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375


def hlg_signal(nits):
    luminance = (nits @ (0.2627, 0.678, 0.0593))[..., None] / 1000
    scene = nits / 1000 / luminance ** (0.2 / 1.2)
    logarithmic = 0.17883277 * np.log(np.maximum(12 * scene - 0.28466892, 1e-9)) + 0.55991073
    return np.where(scene <= 1 / 12, np.sqrt(3 * scene), logarithmic)


def shown_from_hdr(path, nits, transfer):
    signal = {PQ: pq_signal, HLG: hlg_signal}[transfer](nits)
    tags = tagged(colorspace=BT2020, color_primaries=BT2020, color_trc=transfer, color_range=1)
    frame = yuv_frame(patches(signal, 32, 64), BT2020, bits=10)
    return centres(first_frame(write_video(path, [frame], prepare=tags)), *nits.shape[:2])


@pytest.mark.parametrize("transfer", [PQ, HLG])
def test_hdr_keeps_ordinary_colours(tmp_path, transfer):
    colors = np.array([[[170, 90, 80], [80, 160, 90]], [[80, 90, 170], [40, 40, 40]]])
    to_bt2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])
    nits = 203 * (colors / 255) ** 2.4 @ to_bt2020.T
    assert np.abs(shown_from_hdr(tmp_path / "a.mp4", nits, transfer) - colors).max() <= 5


@pytest.mark.parametrize("transfer", [PQ, HLG])
def test_hdr_highlights_stay_apart(tmp_path, transfer):
    nits = np.array([120.0, 203, 400, 1000])[None, :, None].repeat(3, axis=2)
    levels = shown_from_hdr(tmp_path / "a.mp4", nits, transfer)[0, :, 1]
    assert (np.diff(levels) >= 4).all() and levels[1] > 215 and levels[3] < 255
