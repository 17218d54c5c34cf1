import io
import re
import struct

import h5py
import numpy as np
import pytest
import simplejpeg
from PIL import Image

from egopipe.base.errors import InputError
from egopipe.data.sources.episode import Jpeg
from egopipe.data.sources.io.images import footage_of, frame_from_bytes
from egopipe.stages.convert.encoding import Target, encode
from tests.support.converting import convert, refusal_of
from tests.support.formats import jpeg, padded, write_aloha

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 9, 3), np.uint8)


def encoded(format_name, mode="RGB"):
    file = io.BytesIO()
    Image.fromarray(PIXELS).convert(mode).save(file, format_name)
    return file.getvalue()


@pytest.mark.parametrize("mode", ["RGB", "RGBA"])
def test_png_is_exact(mode):
    found = footage_of([("", encoded("PNG", mode))])
    assert (found.height, found.width, found.codec, found.lossless) == (6, 9, "png", True)
    np.testing.assert_array_equal(frame_from_bytes(encoded("PNG", mode), ""), PIXELS)
    np.testing.assert_array_equal(frame_from_bytes(encoded("PNG", mode), "", bgr=True), PIXELS[..., ::-1])


def test_only_colour_jpeg_is_passed_on():
    assert frame_from_bytes(encoded("JPEG") + bytes(9), "") == Jpeg(encoded("JPEG"))
    grey = encoded("JPEG", "L")
    np.testing.assert_allclose(
        frame_from_bytes(grey, ""), Image.open(io.BytesIO(grey)).convert("RGB"), atol=1
    )


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (encoded("PNG")[:-60], "is a damaged PNG"),
        (encoded("JPEG")[:-9], "is a truncated JPEG"),
        (b"\xff\xd8 no more \xff\xd9", "is a damaged JPEG"),
        (encoded("PNG", "I;16"), "has one channel of more than 8 bits"),
        (encoded("EPS"), "is not a JPEG or PNG"),
    ],
    ids=range(5),
)
def test_faults_name_the_frame(data, message):
    with pytest.raises(InputError, match=f"Frame 3 {message}"):
        frame_from_bytes(data, "Frame 3")


@pytest.mark.parametrize("size", [(9000, 1), (20_000, 20_000)])
def test_a_header_beyond_the_limit_is_refused_undecoded(size):
    data = bytearray(encoded("BMP"))
    struct.pack_into("<ii", data, 18, *size)
    with pytest.raises(InputError, match="the limit is 8192"):
        frame_from_bytes(bytes(data), "Frame 3")


@pytest.mark.parametrize("size", [(240, 320), (242, 322), (120, 160)])
def test_shrinking_in_the_decoder_costs_less_than_the_stores_own_jpeg(size):
    coarse = np.random.default_rng(0).integers(0, 256, (15, 20, 3), np.uint8)
    data = jpeg(np.asarray(Image.fromarray(coarse).resize(size[::-1], Image.BICUBIC)))
    plain = np.asarray(Image.open(io.BytesIO(data)).resize((112, 84), Image.BILINEAR), float)
    target = Target(84, 112, "jpeg", 95, "444")
    exact, fast = (encode(Jpeg(data, may_shrink), target, "", measure=True) for may_shrink in (False, True))
    errors = [np.square(np.asarray(Image.open(io.BytesIO(e.data))) - plain).mean() for e in (exact, fast)]
    assert errors[1] < 2 * errors[0] and fast.squared_error == pytest.approx(errors[1], rel=0.25)
    assert (exact.data == fast.data) == (size == (120, 160))
    raw = Target(84, 112, "raw", None, None)
    assert encode(Jpeg(data, True), raw, "").data == encode(Jpeg(data), raw, "").data


def with_spare_bytes(data, marker, spare):
    place = data.rindex(marker)
    return data[:place] + spare + data[place:]


@pytest.mark.parametrize(
    ("marker", "spare"),
    [
        (b"\xff\xd9", bytes(12)),
        (b"\xff\xd9", bytes(range(1, 40))),
        (b"\xff\xd9", bytes(4000)),
        (b"\xff\xd1", bytes(20)),
        (b"\xff\xc4", b"ab"),
    ],
    ids=["webcam", "random", "filler", "restart", "header"],
)
@pytest.mark.parametrize("target", [Target(48, 64, "jpeg", 95, "444"), Target(48, 64, "raw", None, None)])
def test_spare_bytes_change_no_pixel_and_never_reach_the_store(marker, spare, target):
    image = Image.fromarray(PIXELS).resize((64, 48), Image.BICUBIC)
    image.save(file := io.BytesIO(), "JPEG", restart_marker_rows=1)
    data, plain = with_spare_bytes(file.getvalue(), marker, spare), np.asarray(Image.open(file), int)
    with pytest.raises(ValueError, match="extraneous"):
        simplejpeg.decode_jpeg(data)
    assert footage_of([("", data)]).width == 64
    np.testing.assert_allclose(frame_from_bytes(data, "", bgr=True), plain[..., ::-1], atol=3)
    stored = encode(frame_from_bytes(data, ""), target, "").data
    pixels = simplejpeg.decode_jpeg(stored) if target.codec == "jpeg" else np.frombuffer(stored, "u1")
    assert np.abs(pixels.reshape(plain.shape) - plain).mean() < 2


@pytest.mark.parametrize(
    "spoil", [lambda data: data[:-300] + data[-2:], lambda data: data[:-2] + data[-300:]]
)
def test_a_scan_that_lacks_or_repeats_a_part_is_still_damage(spoil):
    data = spoil(jpeg(np.tile(PIXELS, (8, 8, 1))))
    with pytest.raises(InputError, match="damaged JPEG"):
        encode(frame_from_bytes(data, ""), Target(48, 72, "jpeg", 95, "444"), "")


ODD_HEADERS = {
    "spare bytes": lambda data: with_spare_bytes(data, b"\xff\xc4", b"ab"),
    "JFIF revision": lambda data: data.replace(b"JFIF\0\1", b"JFIF\0\2", 1),
    "scan parameters": lambda data: data.replace(b"\x11\0\x3f\0", b"\x11\0\0\0", 1),
}


@pytest.mark.parametrize("oddity", ODD_HEADERS)
def test_an_odd_header_changes_no_pixel_and_hides_no_damage(oddity):
    sound, target = jpeg(np.tile(PIXELS, (8, 8, 1))), Target(48, 72, "raw", None, None)
    odd = ODD_HEADERS[oddity](sound)
    assert odd != sound
    assert encode(frame_from_bytes(odd, ""), target, "").data == encode(Jpeg(sound), target, "").data
    with pytest.raises(InputError, match="damaged JPEG"):
        encode(frame_from_bytes(odd[:-300] + odd[-2:], ""), target, "")


def finishing_early(data):
    """Change the first bit that makes the decoder finish early, by a few bytes."""
    for place in range(data.index(b"\xff\xda") + 20, len(data) - 2):
        changed = data[:place] + bytes([data[place] ^ 4]) + data[place + 1 :]
        try:
            simplejpeg.decode_jpeg(changed)
        except ValueError as error:
            if re.search(r" [1-5]?\d extraneous bytes before marker 0xd9", str(error)):
                return changed
    raise AssertionError("no such bit")


@pytest.mark.parametrize("color_order", ["rgb", "bgr"])
@pytest.mark.parametrize(
    ("change", "changed", "is_damage"),
    [
        (finishing_early, [7], True),
        (lambda data: with_spare_bytes(data, b"\xff\xd9", bytes(range(1, 40))), range(0, 12, 2), False),
        (lambda data: with_spare_bytes(data, b"\xff\xd9", bytes(12)), [7], False),
    ],
    ids=["a changed bit", "a webcam's habit", "padding"],
)
def test_bytes_left_over_in_a_rare_frame_are_damage(tmp_path, color_order, change, changed, is_damage):
    sound = jpeg(np.asarray(Image.fromarray(PIXELS).resize((96, 64), Image.BICUBIC)))
    with h5py.File(write_aloha(tmp_path / "source/0.hdf5", 0, 12, cameras=()), "a") as file:
        file["observations/images/top"] = padded(
            [change(sound) if n in changed else sound for n in range(12)]
        )
    if is_damage:
        assert re.search("7.* damaged JPEG", refusal_of(tmp_path / "source", {"color_order": color_order}))
    else:
        assert len(convert(tmp_path / "source", {"color_order": color_order}).episodes[0]) == 12
