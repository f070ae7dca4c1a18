import os
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from packcall._data._inputs import random_inputs
from support.tensor_info import info, load_inputs

X = np.arange(4, dtype=np.float32).reshape(1, 4)
ONE = [info((1, 4))]
TWO = [info((1, 4), name="a"), info((1, 4), name="serving/b:0")]


@pytest.fixture(autouse=True)
def _in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def load(infos, *files):
    arrays = [each.array for each in load_inputs(infos, files)]
    assert [(a.shape, a.dtype) for a in arrays] == [(i.shape, i.dtype) for i in infos]
    return arrays


@pytest.mark.parametrize("stored", [X, X[0], X.astype(">f4")], ids=["same", "unbatched", "swapped"])
def test_npy(stored):
    np.save("x.npy", stored)
    np.testing.assert_array_equal(load(ONE, "x.npy"), [X])


@pytest.mark.parametrize("name", ["x.raw", "x.BIN", "x", "gain=2.dat"])
def test_raw_bytes(name):
    X.tofile(name)
    np.testing.assert_array_equal(load(ONE, name), [X])


def test_text_that_happens_to_have_the_size_is_doubted():
    for name in "x.csv", "x.raw":
        Path(name).write_text("1.0,2.0,3.0,4.0\n")
    assert "by its size alone" in load_inputs(ONE, ["x.csv"])[0].warning
    assert load_inputs(ONE, ["x.raw"])[0].warning is None


@pytest.mark.parametrize("save", [np.save, lambda name, array: array.tofile(name)])
def test_an_input_may_come_through_a_pipe(save):
    save("x.npy", X)
    reading, writing = os.pipe()
    with open(writing, "wb") as pipe:
        pipe.write(Path("x.npy").read_bytes())
    with open(reading, "rb"):
        np.testing.assert_array_equal(load(ONE, f"/dev/fd/{reading}"), [X])


def test_content_decides_when_there_is_no_suffix():
    Image.new("L", (2, 2), 7).save("picture", "PNG")
    with open("array", "wb") as stream:
        np.save(stream, X)
    picture, array = load([info((1, 2, 2), "uint8", name="p"), *ONE], "picture", "array")
    assert (picture == 7).all()
    np.testing.assert_array_equal(array, X)


@pytest.mark.parametrize(
    "files",
    [
        ["a.npy", "b.npy"],
        ["serving/b:0=b.npy", "a=a.npy"],
        ["b.npy", "a=a.npy"],
        ["1=b.npy", "0=a.npy"],
        ["named.npz"],
        ["ordered.npz"],
    ],
)
def test_several_inputs(files):
    np.save("a.npy", X)
    np.save("b.npy", -X)
    np.savez("named.npz", **{"serving/b:0": -X, "a": X})
    np.savez_compressed("ordered.npz", X, -X)
    np.testing.assert_array_equal(load(TWO, *files), [X, -X])


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["x.npy"], "There is 1 file for 'a'"),
        (["a=x.npy", "a=x.npy"], "'a' is given twice"),
        (["c=x.npy", "x.npy"], "The inputs are 'a', 'serving/b:0'"),
        (["x.npy", "a.npz"], "its array is named after input 'a'"),
        (["other.npz"], r"holds the arrays \['p', 'q'\]"),
    ],
)
def test_inputs_are_never_matched_by_guessing(files, message):
    np.save("x.npy", X)
    np.savez("a.npz", a=X)
    np.savez("other.npz", p=X, q=X)
    with pytest.raises(ValueError, match=message):
        load(TWO, *files)


@pytest.mark.parametrize("stored", [X.astype(np.float64), X.T, X.astype(object)])
@pytest.mark.parametrize(("save", "name"), [(np.save, "x.npy"), (np.savez, "x.npz")])
def test_nothing_is_cast_reshaped_or_unpickled(stored, save, name):
    save(name, stored)
    with pytest.raises(
        ValueError, match=rf"{name}: .*holds {stored.dtype} .* \(float32 \[1, 4\]\)"
    ):
        load(ONE, name)


def test_a_huge_array_is_refused_by_its_header():
    with open("x.npy", "wb") as stream:
        header = {"descr": "<f4", "fortran_order": False, "shape": (10**12,)}
        np.lib.format.write_array_header_1_0(stream, header)
    with pytest.raises(ValueError, match=r"holds float32 \[1000000000000\]"):
        load(ONE, "x.npy")


@pytest.mark.parametrize(("save", "name"), [(np.save, "x.npy"), (np.savez, "x.npz")])
def test_every_truncation_is_refused_by_name(save, name):
    save(name, X)
    whole = Path(name).read_bytes()
    for length in range(len(whole)):
        Path(name).write_bytes(whole[:length])
        with pytest.raises(ValueError, match=f"^{name}[: ]"):
            load(ONE, name)


@pytest.mark.parametrize(
    ("name", "size", "message"),
    [
        ("x.raw", 15, "takes 16 bytes, but the file has 15"),
        ("x.raw", 17, "the file has more"),
        ("x.txt", 15, "not an image .* or the 16 raw bytes"),
    ],
)
def test_a_file_of_the_wrong_size(name, size, message):
    Path(name).write_bytes(b"?" * size)
    with pytest.raises(ValueError, match=message):
        load(ONE, name)


def test_a_mean_and_std_are_not_ignored():
    np.save("x.npy", X)
    with pytest.raises(ValueError, match="only to images"):
        load_inputs(ONE, ["x.npy"], preset="unit")


@pytest.mark.parametrize(
    ("dtype", "scale", "low", "high"),
    [
        ("uint8", 0, 0, 255),
        ("int8", 0.1, -128, 127),
        ("int16", 0.1, -32768, 32767),
        ("int32", 0, 0, 1),
        ("bool", 0, False, True),
        ("float32", 0, -1, 1),
    ],
)
def test_random_inputs_cover_the_range_and_repeat(dtype, scale, low, high):
    infos = [info((100_000,), dtype, scale=scale), info((), dtype)]
    values, scalar = (each.array for each in random_inputs(infos))
    assert (values.dtype, scalar.dtype, scalar.shape) == (dtype, dtype, ())
    assert [values.min().item(), values.max().item()] == pytest.approx([low, high], rel=1e-3)
    np.testing.assert_array_equal(random_inputs(infos)[0].array, values)


def test_an_array_may_choose_a_dynamic_size_but_other_inputs_need_one():
    infos = [info((1, -1, 3))._replace(dynamic_axes=(1,))]
    np.save("x.npy", np.zeros((5, 3), np.float32))
    assert load_inputs(infos, ["x.npy"])[0].array.shape == (1, 5, 3)
    Image.new("L", (3, 5)).save("x.png")
    for attempt in lambda: random_inputs(infos), lambda: load_inputs(infos, ["x.png"]):
        with pytest.raises(ValueError, match="--shape x=1,SIZE,3"):
            attempt()
