import io

import numpy as np
import pytest
from PIL import ExifTags, Image

from packcall._data._images import open_image
from packcall.runtime._model._metadata import Normalization
from support.tensor_info import info, load_inputs

RGB = info((1, 2, 2, 3), "uint8")
SIGNED = Normalization((127.5,), (127.5,))


def read_image(stream, into, asked=None):
    return load_inputs([into], [open_image(stream)], **(vars(asked) if asked else {}))[0]


def read(picture, into=RGB, normalization=None, format="PNG", **options):
    stream = io.BytesIO()
    picture.save(stream, format, **options)
    array = read_image(stream, into, normalization).array
    assert (array.shape, array.dtype) == (into.shape, into.dtype)
    return array


@pytest.mark.parametrize(
    ("mode", "colour", "format", "expected"),
    [
        ("RGB", (1, 2, 3), "BMP", [1, 2, 3]),
        ("L", 77, "PNG", [77] * 3),
        ("1", 1, "PNG", [255] * 3),
        ("P", (10, 20, 30), "GIF", [10, 20, 30]),
        ("CMYK", (255, 0, 0, 0), "TIFF", [0, 255, 255]),
        ("I;16", 100 * 257, "PNG", [100] * 3),
        ("I;16B", 100 * 257, "TIFF", [100] * 3),
        ("I", 100 * 257, "PPM", [100] * 3),
        ("RGBA", (9, 9, 9, 0), "PNG", [255] * 3),
        ("RGBA", (255, 0, 0, 128), "PNG", [255, 127, 127]),
        ("LA", (9, 0), "PNG", [255] * 3),
    ],
)
def test_every_pixel_format_gives_the_colour_that_a_viewer_shows(mode, colour, format, expected):
    assert read(Image.new(mode, (5, 4), colour), format=format)[0, 0, 0].tolist() == expected


def test_a_transparent_palette_entry_is_white():
    assert (read(Image.new("P", (2, 2), (10, 20, 30)), transparency=0) == 255).all()


def test_exif_rotation_is_honoured():
    pixels = np.array([[1, 2, 3], [4, 5, 6]], np.uint8)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    upright = read(Image.fromarray(pixels), info((1, 3, 2), "uint8"), exif=exif)
    np.testing.assert_array_equal(upright[0], np.rot90(pixels, -1))


def test_resizing_is_lanczos_and_keeps_height_and_width_apart():
    picture = Image.fromarray(np.random.default_rng(0).integers(0, 256, (20, 30, 3), np.uint8))
    expected = np.asarray(picture.resize((7, 5), Image.Resampling.LANCZOS))
    np.testing.assert_array_equal(read(picture, info((1, 5, 7, 3), "uint8"))[0], expected)
    np.testing.assert_array_equal(read(picture, info((5, 7, 3), "uint8")), expected)
    planes = read(picture, info((1, 3, 5, 7), "uint8"))[0]
    np.testing.assert_array_equal(planes, expected.transpose(2, 0, 1))


def test_the_linear_filter_rounds_the_nearest_four_pixels_as_opencv_does():
    pixels = np.random.default_rng(0).integers(0, 256, (16, 24, 3), np.uint8)
    (found,) = load_inputs([info((4, 6, 3), "uint8")], [Image.fromarray(pixels)], filter="linear")
    middles = pixels.reshape(4, 4, 6, 4, 3)[:, 1:3, :, 1:3]
    np.testing.assert_array_equal(found.array, np.floor(middles.mean(axis=(1, 3)) + 0.5))


@pytest.mark.parametrize(
    ("dtype", "scale", "normalization", "expected"),
    [
        ("uint8", 0, None, [0, 51, 255]),
        ("float32", 0, SIGNED, [-1, -0.6, 1]),
        ("float32", 0, Normalization((0,), (255,)), [0, 0.2, 1]),
        ("float32", 0, Normalization((1, 1, 5), (1, 2, 10)), [-1, 25, 25]),
        ("int8", 0.003, Normalization((0,), (255,)), [-10, 57, 127]),
        ("int32", 0, None, [0, 51, 255]),
        ("int16", 0.001, SIGNED, [-1010, -610, 990]),
    ],
)
def test_pixels_become_the_models_numbers(dtype, scale, normalization, expected):
    into = info((1, 1, 1, 3), dtype, scale=scale, zero_point=-10)
    values = read(Image.new("RGB", (1, 1), (0, 51, 255)), into, normalization)
    assert values.ravel().tolist() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("dtype", "scale", "zero_point", "expected"),
    [
        ("uint8", 1 / 128, 128, [0, 51, 255]),
        ("uint8", 1 / 255, 0, [0, 51, 255]),
        ("int8", 1 / 255, -128, [-128, -77, 127]),
        ("int8", 0.018658, -14, [-128, -75, 127]),  # ImageNet's mean and std, for each channel.
    ],
)
def test_a_quantised_range_that_is_a_presets_says_what_pixels_become(
    dtype, scale, zero_point, expected
):
    into = info((1, 1, 1, 3), dtype, scale=scale, zero_point=zero_point)
    assert read(Image.new("RGB", (1, 1), (0, 51, 255)), into).ravel().tolist() == expected


@pytest.mark.parametrize(
    ("mode", "into", "normalization", "message"),
    [
        ("RGB", info((1, 784)), None, "not that of one image"),
        ("RGB", info((1, 2, 2, 3)), None, "Give --preset imagenet, signed"),
        ("RGB", info((1, 2, 2, 3), "int8", scale=0.5), None, "Give --preset imagenet, signed"),
        ("RGB", info((1, 2, 2, 3), "bool"), SIGNED, "cannot hold pixels"),
        ("RGB", RGB, Normalization(), "a mean and std do not apply"),
        ("RGB", info((1, 2, 2, 3)), Normalization((1, 2)), "2 values, for a 3-channel"),
        ("F", RGB, None, "no agreed range"),
    ],
)
def test_refusals(mode, into, normalization, message):
    with pytest.raises(ValueError, match=message):
        read(Image.new(mode, (2, 2)), into, normalization, format="TIFF")


def test_a_truncated_image_is_refused():
    stream = io.BytesIO()
    Image.effect_noise((64, 64), 50).save(stream, "JPEG")
    with pytest.raises(ValueError, match="cannot be decoded"):
        read_image(io.BytesIO(stream.getvalue()[:-500]), RGB, None)


def gradient(into, asked=None):
    stream = io.BytesIO()
    Image.linear_gradient("L").save(stream, "PNG")
    return read_image(stream, into, asked)


def test_a_recipe_for_pixels_from_0_to_1_is_doubted():
    warning = gradient(info((8, 8)), Normalization((0.5,), (0.2,))).warning
    assert "give --mean 127.5 --std 51." in warning


def test_clipping_is_doubted():
    into = info((256, 256), "int8", scale=1 / 255, zero_point=-128)
    assert gradient(into, Normalization((0,), (255,))).warning is None
    assert gradient(into, Normalization()).warning.startswith("50% of the image was clipped")


def test_16_bit_grey_keeps_its_transparency():
    picture = Image.fromarray(np.array([[0, 257], [0, 257]], np.uint16))
    assert read(picture, transparency=0)[0, 0, :, 0].tolist() == [255, 1]


def test_32_bit_grey_is_not_taken_for_16():
    with pytest.raises(ValueError, match="int32 pixels have no agreed range"):
        read(Image.new("I", (2, 2), 200), format="TIFF")


def test_a_mean_for_pixels_up_to_one_is_doubted():
    stream = io.BytesIO()
    Image.new("RGB", (2, 2)).save(stream, "PNG")
    assert "--mean 102 " in read_image(stream, info(RGB.shape), Normalization((0.4,))).warning
