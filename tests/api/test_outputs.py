import numpy as np
import pytest

from packcall._data._archives import OutputWriter
from packcall._tasks._outputs import best_classes, class_scores, summarize
from support.tensor_info import info


def output(values, dtype="float32", **quantization):
    array = np.array(values, dtype)
    return info(array.shape, dtype, **quantization), array


def test_scores_are_dequantised_and_ties_keep_their_order():
    top = best_classes(
        class_scores(*output([[-128, 127, 0, 0]], "int8", scale=1 / 256, zero_point=-128)), 3
    )
    assert [(each.index, each.score) for each in top] == [(1, 255 / 256), (2, 0.5), (3, 0.5)]


def test_nan_is_counted_and_never_the_best_class():
    scores = output([np.nan, 1, 3])
    assert [each.index for each in best_classes(class_scores(*scores), 3)] == [2, 1, 0]
    summary = summarize(*scores)
    assert (summary.not_finite, summary.min, summary.max, summary.mean) == (1, 1, 3, 2)


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        ([[1, 2], [3, 4]], "float32"),
        ([1, 2], "int64"),
        ([True, False], "bool"),
        (1, "float32"),
        ([], "float32"),
    ],
)
def test_other_outputs_are_not_class_scores(values, dtype):
    assert class_scores(*output(values, dtype)) is None
    assert summarize(*output(values, dtype)).values == np.ravel(values).tolist()


@pytest.mark.parametrize(
    ("names", "keys"),
    [(["file", "a/b:0"], ["file", "a/b:0"]), (["y", "y"], ["arr_0", "arr_1"])],
)
def test_every_output_is_saved(tmp_path, names, keys):
    path = tmp_path / "out.npz"
    with OutputWriter([info((), name=name) for name in names], path) as writer:
        writer.add("", [np.array(1), np.array(2)])
        writer.save(stacked=False)
    with np.load(path) as saved:
        assert {key: saved[key].item() for key in saved} == dict(zip(keys, [1, 2]))
