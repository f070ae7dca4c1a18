"""What a model's author packed beside its graph."""

import json
import math
import zipfile

import numpy as np
import pytest

from modelgen import tiny
from packcall.runtime.tflite._metadata import read_metadata
from support.metadata import with_file, with_metadata

STATED = {"task": "pose", "imgsz": [224, 320], "names": {0: "it's", 1: "é"}, "nms": False}
SIGMOIDS = "0.9,2,0.5\n\n1,1.5,-1,0.25"
TRANSFORMS = [lambda x: x, math.log, lambda x: math.log(x) - math.log(1 - x)]


def calibration(text=SIGMOIDS, transform=0):
    content = with_metadata(tiny.identity((1, 3)), calibration=("sigmoids.csv", transform, 0.125))
    return read_metadata(with_file(content, "sigmoids.csv", text)).score_calibrations.get("y")


@pytest.mark.parametrize(
    ("name", "written"), [("metadata.json", json.dumps), ("temp_meta.txt", str), ("meta.txt", str)]
)
def test_an_exporters_dictionary_gives_the_properties(name, written):
    content = with_metadata(tiny.identity((1, 2)), label_files=["labels.txt"])
    assert read_metadata(with_file(content, name, written(STATED))).properties == {
        "task": "pose",
        "imgsz": "[224, 320]",
        "names": '{"0": "it\'s", "1": "é"}',
        "nms": "false",
    }


@pytest.mark.parametrize("text", ["cat\ndog", "[1]", "{'a': print()}", "[" * 10000])
def test_a_file_of_that_name_with_no_dictionary_gives_none(text):
    metadata = read_metadata(with_file(tiny.identity((1, 2)), "meta.txt", text))
    assert (metadata.properties, metadata.texts) == ({}, {"meta.txt": text.encode()})


@pytest.mark.parametrize("transform", range(3))
@pytest.mark.parametrize("text", [SIGMOIDS, SIGMOIDS.replace("\n", "\r\n") + "\r\n"])
def test_scores_are_calibrated_by_the_schemas_formula(transform, text):
    def f(x, scale, slope, offset):
        return scale / (1 + math.exp(-(slope * TRANSFORMS[transform](x) + offset)))

    scores = [[0.1, 0.7, 0.25], [0.8, 0.1, 0.6]]  # 0.25 is not above the last class's min_score.
    expected = [
        [f(0.1, 0.9, 2, 0.5), 0.125, 0.125],
        [f(0.8, 0.9, 2, 0.5), 0.125, f(0.6, 1, 1.5, -1)],
    ]
    found = calibration(text, transform)
    np.testing.assert_allclose(found.apply(scores), expected, rtol=1e-6)
    boxes = found.apply([0.6, 0.8], classes=np.float32([2, 0]))
    np.testing.assert_allclose(boxes, [expected[1][2], expected[1][0]], rtol=1e-6)


def test_scores_of_0_and_1_stay_finite_and_nan_stays_nan():
    found = calibration(transform=2).apply([0, 1, np.nan], classes=[0, 0, 0])
    np.testing.assert_allclose(found, [0, 0.9, np.nan], atol=1e-7)


def test_a_calibration_for_other_classes_is_refused():
    with pytest.raises(ValueError, match=r"of 3 classes, but its output has the shape \[1, 2\]"):
        calibration().apply([[0.5, 0.5]])
    with pytest.raises(ValueError, match="classes 0 to 2, but it gave classes from 1 to 3"):
        calibration().apply([0.5, 0.5], classes=[1, 3])


@pytest.mark.parametrize("text", ["1,2", "1,2,3,4,5", "1,2,three"])
def test_a_malformed_calibration_is_left_out(text):
    assert calibration(text) is None


@pytest.mark.slow
def test_packed_files_cannot_unpack_to_much_memory():
    content = with_file(tiny.identity((1, 2)), "a.txt", "unbounded", zipfile.ZIP_BZIP2)
    for name in "bcd":
        content = with_file(content, f"{name}.txt", bytes(15 << 20))
    assert list(read_metadata(content).texts) == ["b.txt", "c.txt"]
