"""Files that are not whole models."""

import contextlib
import os

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import packcall
from modelgen import Builder, Tensor, tiny
from packcall import ModelError
from packcall.runtime import tflite
from support.oracle import assert_same, noise

READERS = [tflite.create, tflite.inspect, packcall.load_module]
SAMPLES = [tiny.calculator(), tiny.register(), tiny.detector(), tiny.mean_colour(), tiny.nonzero()]


@pytest.mark.parametrize("read", READERS)
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"TFL", "is not a TFLite model"),
        (b"<!DOCTYPE html><html>", "is not a TFLite model"),
        (b"version https://git-lfs.github.com/spec/v1\n", "looks like a Git LFS pointer"),
        (tiny.affine()[:200], r"\(200 bytes\) is truncated or damaged"),
    ],
    ids=["empty", "short", "page", "lfs", "truncated"],
)
def test_a_bad_file_is_named_with_its_fault(saved, read, content, message):
    with pytest.raises(ModelError, match=f"model.tflite {message}"):
        read(saved(content))


@pytest.mark.parametrize("read", READERS)
def test_a_path_that_is_no_file(tmp_path, read):
    with pytest.raises(FileNotFoundError, match=r"model\.tflite"):
        read(tmp_path / "model.tflite")
    (tmp_path / "model.tflite").mkdir()
    with pytest.raises(IsADirectoryError, match=r"model\.tflite"):
        read(tmp_path / "model.tflite")


@pytest.mark.parametrize("read", READERS)
def test_a_huge_file_of_something_else_is_not_read(saved, read):
    path = saved(b"")
    os.truncate(path, 1 << 36)
    with pytest.raises(ModelError, match="is not a TFLite model"):
        read(path)


def test_every_kind_of_source(saved):
    content, x = tiny.affine(), noise((1, 4))
    path = saved(content, os.fsdecode(b"caf\xe9 100%s.tflite"))
    for source in path, str(path), bytearray(content), memoryview(content), content + b"PK\5\6":
        assert_same(tflite.create(source)(x), [2 * x + 1])
    with pytest.raises(TypeError, match="a path or bytes, not int"):
        tflite.create(0)


@pytest.mark.parametrize("content", SAMPLES, ids=range(len(SAMPLES)))
def test_every_truncation_is_refused(content):
    for size in range(len(content) - 3):  # The rest may be padding.
        with pytest.raises(ModelError):
            tflite.create(content[:size])


def test_truncations_of_a_real_model_are_refused(real_models):
    content = (real_models / "kws_ref_model.tflite").read_bytes()
    for size in range(0, len(content) - 3, 53):
        with pytest.raises(ModelError):
            tflite.create(content[:size])


@pytest.mark.slow
@settings(max_examples=500)
@given(st.sampled_from(SAMPLES), st.dictionaries(st.integers(8, 9999), st.integers(0, 255)))
def test_damage_gives_a_description_or_a_model_error(content, damage):
    damaged = bytearray(content)
    for position, byte in damage.items():
        damaged[position % len(content)] = byte
    with contextlib.suppress(ModelError):
        repr(tflite.inspect(damaged))


def negating(source):
    """A model whose one operator reads what `source(graph)` gives."""
    builder = Builder()
    graph = builder.graph()
    graph.op("NEG", [source(graph)], [graph.output("y", (1,))])
    return builder.build()


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (lambda graph: Tensor(99, (1,), "float32", 0), "a tensor, operator or buffer that it"),
        (lambda graph: graph.input("x", (1,) * 33), "over 32 dimensions, which is past packcall"),
        (lambda graph: graph.input(b"\xff", (1,)), "a name that is not text"),
        (lambda graph: graph.input(b"\xed\xa0\x80", (1,)), "a name that is not text"),
        (lambda graph: [graph.input("x", (1,)) for _ in range(4097)].pop(), "more than 4096"),
        (lambda graph: graph.input("x", (2**31 - 1,) * 3), "over the limit of 2 GiB"),
    ],
    ids=["index", "rank", "bytes", "surrogate", "ports", "size"],
)
def test_a_model_beyond_the_limits(source, message):
    with pytest.raises(ModelError, match=message):
        tflite.create(negating(source))


def reshaped(graph, shape):
    weights = graph.constant(np.ones(2, np.float32))
    graph._graph.tensors[weights.id].shape = shape
    return weights


@pytest.mark.parametrize(
    ("operands", "message"),
    [
        (lambda graph, x, y: ([reshaped(graph, [3])], [y]), "weights that do not fit their shape"),
        (lambda graph, x, y: ([reshaped(graph, [0])], [y]), "weights that do not fit their shape"),
        (lambda graph, x, y: ([x], [reshaped(graph, [2])]), "writes to its weights"),
        (lambda graph, x, y: ([x], []), "lacks an input or an output"),
        (lambda graph, x, y: ([x._replace(id=-1)], [y]), "lacks an input or an output"),
    ],
    ids=["short", "empty", "overwritten", "no output", "no input"],
)
def test_what_kernels_take_on_trust_is_checked_first(operands, message):
    builder = Builder()
    graph = builder.graph()
    graph.op("NEG", *operands(graph, graph.input("x", (2,)), graph.output("y", (2,))))
    with pytest.raises(ModelError, match=f"damaged: it has .*{message}"):
        tflite.inspect(builder.build())


def test_no_real_model_is_called_damaged(real_models):
    assert all(tflite.inspect(path).operators for path in real_models.glob("*.tflite"))
