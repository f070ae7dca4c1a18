import io

import numpy as np
import pytest

from packcall.runtime._labels import Labels
from packcall.runtime._outputs import apply_fitting_labels, apply_labels, save_outputs, summarize
from support.tensor_info import info


def summary(values, dtype="float32", **quantization):
    array = np.array(values, dtype)
    return summarize(info(array.shape, dtype, **quantization), array, top=3)


def labels(text):
    return Labels("labels.txt", io.BytesIO(text.encode()))


def test_scores_are_dequantised_and_ties_keep_their_order():
    top = summary([[-128, 127, 0, 0]], "int8", scale=1 / 256, zero_point=-128).top
    assert [(each.index, each.score) for each in top] == [(1, 255 / 256), (2, 0.5), (3, 0.5)]


def test_nan_is_counted_and_never_the_best_class():
    output = summary([np.nan, 1, 3])
    assert [each.index for each in output.top] == [2, 1, 0]
    assert (output.not_finite, output.min, output.max, output.mean) == (1, 1, 3, 2)


@pytest.mark.parametrize(
    ("values", "dtype"),
    [([[1, 2], [3, 4]], "float32"), ([1, 2], "int64"), (1, "float32"), ([], "float32")],
)
def test_other_outputs_are_not_class_scores(values, dtype):
    output = summary(values, dtype)
    assert output.top is None
    assert output.values == np.ravel(values).tolist()


def test_labels_go_to_the_output_that_they_fit():
    box, scores = summary([[1, 2, 3, 4]]), summary([[0.1, 0.9]])
    assert apply_labels([box, scores], labels("cat\ndog")) == []
    assert (box.top[0].label, scores.top[0].label) == (None, "dog")


def test_labels_that_do_not_fit_are_used_only_if_asked_for_and_with_a_warning():
    output = summary([[0.1, 0.8, 0.1]])
    assert not apply_fitting_labels([output], [labels("cat\ndog")])
    assert output.top[0].label is None
    (warning,) = apply_labels([output], labels("cat\ndog"))
    assert output.top[0].label == "dog"
    assert "2 labels in labels.txt do not match the 3 classes" in warning
    assert "background" in warning


def test_unused_labels_are_reported():
    (warning,) = apply_labels([summary(1)], labels("cat"))
    assert "was not used" in warning


@pytest.mark.parametrize(
    ("names", "keys"),
    [(["file", "a/b:0"], ["file", "a/b:0"]), (["y", "y"], ["arr_0", "arr_1"])],
)
def test_every_output_is_saved(tmp_path, names, keys):
    path = tmp_path / "out.npz"
    save_outputs(path, [info((), name=name) for name in names], [np.array(1), np.array(2)])
    with np.load(path) as saved:
        assert {key: saved[key].item() for key in saved} == dict(zip(keys, [1, 2]))
