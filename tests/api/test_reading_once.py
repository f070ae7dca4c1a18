"""Several models or cells share the work of reading a set and of decoding its pictures."""

import shutil
from pathlib import Path

import pytest

import packcall
from modelgen import tiny
from packcall._data import _datasets, _images
from support import pictures

pytestmark = [pytest.mark.one_binding, pytest.mark.usefixtures("files")]

MODELS = "a.tflite", "b.tflite", "c.tflite"
STATED = {"resize": "stretch", "bgr": False}  # There is then no trial.


@pytest.fixture
def files(here):
    for name in MODELS:
        Path(name).write_bytes(pictures.classifier())
    pictures.class_folders(each=2)


def calls_of(monkeypatch, module, name):
    calls, real = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *args: calls.append(args) or real(*args))
    return calls


@pytest.fixture
def decoded(monkeypatch):
    return calls_of(monkeypatch, _images, "resized")


def test_a_sweep_decodes_each_picture_once(on, decoded):
    rows = packcall.sweep(MODELS, data="set", runs=1, on=on, **STATED)
    assert ([row.accuracy.metrics["top1"] for row in rows], len(decoded)) == ([1, 1, 1], 6)


def test_decoded_pictures_leave_most_of_a_small_disk_free(on, decoded, monkeypatch):
    usage = shutil.disk_usage(".")._replace(free=4 * 8 * 8 * 3)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    rows = packcall.sweep(MODELS, data="set", runs=1, on=on, **STATED)
    assert [row.accuracy.metrics["top1"] for row in rows] == [1, 1, 1]
    assert len(decoded) == 1 + 5 * len(MODELS)  # There is room to keep only the first.


def test_more_cells_do_not_read_a_set_more_often(on, monkeypatch):
    reads = calls_of(monkeypatch, _datasets, "_whole")
    packcall.sweep(MODELS[0], data="set", runs=1, on=on, **STATED)
    for_one = len(reads)
    packcall.sweep(MODELS, threads=[1, 2], data="set", runs=1, on=on, **STATED)
    assert len(reads) == 2 * for_one


def test_a_comparison_decodes_each_picture_once(on, decoded):
    a, b = (tiny.identity((1, 8, 8, 3), *kind) for kind in (["float32"], ["uint8", 1 / 255, 0]))
    assert packcall.compare_outputs(a, b, "set", preset="unit", on=on)
    assert len(decoded) == 6
