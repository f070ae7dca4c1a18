"""A gate passes, and a sweep names a best model, only when that is proven."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import packcall
from modelgen import tiny
from support import pictures

pytestmark = [pytest.mark.one_binding, pytest.mark.usefixtures("files")]

PERFECT = {"min": {"top1": "90%"}}


@pytest.fixture
def files(here):
    Path("m.tflite").write_bytes(pictures.classifier())
    pictures.class_folders(each=2)


def best_of(rows):
    return [each.best for each in rows.choice.rankings]


def damage_a_picture():
    Path("set/red/0.png").write_text("damaged")


def make_a_class_unreadable():
    for each in list(Path("set/red").iterdir()):
        each.rename(each.with_suffix(".heic")).write_text("a phone's photo")


def add_a_class_that_the_model_lacks():
    pictures.save("set/purple/0.png", 0)


@pytest.mark.parametrize(
    "spoil", [damage_a_picture, make_a_class_unreadable, add_a_class_that_the_model_lacks]
)
def test_what_was_left_out_fails_a_gate_and_a_choice(on, spoil):
    spoil()
    found = packcall.evaluate("m.tflite", "set", on=on, **PERFECT)
    assert (found.metrics["top1"], found.passed) == (1, False)
    assert "--allow-skipped" in found.failures[0]
    assert packcall.evaluate("m.tflite", "set", on=on, allow_skipped=True, **PERFECT)
    options = {"data": "set", "runs": 1, "on": on, **PERFECT}
    assert best_of(packcall.sweep("m.tflite", **options)) == [None]
    assert best_of(packcall.sweep("m.tflite", allow_skipped=True, **options)) == [0]


def test_a_comparison_does_not_pass_on_the_files_that_it_could_read(on):
    damage_a_picture()
    options = {"min_top1": "98%", "on": on}
    assert not packcall.compare_outputs("m.tflite", "m.tflite", "set", **options)
    assert packcall.compare_outputs("m.tflite", "m.tflite", "set", allow_skipped=True, **options)


def test_a_limit_inside_a_subsets_interval_is_undecided(on):
    assert packcall.evaluate("m.tflite", "set", on=on, **PERFECT).outcome == "passed"
    found = packcall.evaluate("m.tflite", "set", limit=3, on=on, **PERFECT)
    assert (found.outcome, found.passed) == ("undecided", False)
    assert "raise --limit" in found.failures[0]
    assert packcall.evaluate("m.tflite", "set", limit=3, allow_undecided=True, on=on, **PERFECT)
    options = {"data": "set", "limit": 3, "runs": 1, "on": on, **PERFECT}
    assert best_of(packcall.sweep("m.tflite", **options)) == [None]


def test_two_detectors_that_found_nothing_are_undecided(on):
    blind = tiny.fixed_outputs(np.zeros((1, 7, 21)))
    assert packcall.compare_outputs(blind, blind, "set", on=on).outcome == "undecided"
    assert packcall.compare_outputs(blind, blind, "set", allow_undecided=True, on=on)


def test_outputs_that_are_not_numbers_are_wrong(on):
    shutil.rmtree("set")
    pictures.class_folders(names=["0"])
    found = packcall.evaluate(tiny.fixed_outputs(np.full((1, 3), np.nan)), "set", on=on)
    assert (found.metrics["top1"], "NaN" in str(found.warnings)) == (0, True)


def test_a_stray_quote_does_not_end_a_table(on):
    rows = [f"set/{name}/{n}.png,{name}" for name in pictures.COLOURS for n in range(2)]
    rows[2] = rows[2].replace(",", ',"')
    Path("set.csv").write_text("\n".join(["file,label", *rows]))
    with pytest.raises(ValueError, match=r"set\.csv.* line 4"):
        packcall.evaluate("m.tflite", "set.csv", on=on)


def test_a_limit_does_not_fall_in_step_with_classes_that_take_turns(on):
    always_red = tiny.fixed_outputs(np.array([[1, 0, 0]]))
    samples = [(pictures.of_class(0), each % 3) for each in range(300)]
    assert packcall.evaluate(always_red, samples, limit=100, on=on).metrics["top1"] < 0.5
    unsized = iter(sorted(samples, key=lambda each: each[1]))
    found = packcall.evaluate(always_red, unsized, limit=100, on=on, **PERFECT)
    assert (found.metrics["top1"], found.outcome) == (1, "incomplete")


def test_a_few_masks_decide_nothing_and_neither_does_the_background(on):
    blank = tiny.fixed_outputs(np.zeros((1, 32, 32, 4)))
    samples = [(pictures.of_class(0), np.zeros((8, 8), int))] * 5
    assert packcall.evaluate(blank, samples, limit=2, min="miou=0.9", on=on).outcome == "undecided"
    assert packcall.compare_outputs(blank, blank, "set", on=on).outcome == "undecided"


def test_rows_that_look_like_headings_or_comments_are_not_lost(on):
    pictures.save("#1.png", 1)
    Path("a.heic").write_text("a phone's photo")
    Path("set.csv").write_text("file,label\na.heic,red\nset/red/0.png,red\n#1.png,red\n#2.png,red")
    found = packcall.evaluate("m.tflite", "set.csv", on=on)
    assert (found.metrics["top1"], len(found.skipped)) == (0.5, 1)


@pytest.mark.parametrize("head", [None, "logit"])
def test_two_logits_agree_only_on_the_same_side_of_zero(on, head):
    a, b = (tiny.fixed_outputs(np.array([[each]])) for each in (0.3, -0.3))
    options = {"min_top1": "98%", "labels": ["no", "yes"], "head": head, "on": on}
    assert packcall.compare_outputs(a, a, "set", **options)
    assert not packcall.compare_outputs(a, b, "set", **options)


def boxes_whose_last_scores_are(score, shape):
    tables = np.tile(np.float32([100, 100, 600, 600, 0.9, 0.9]), (*shape, 1))
    tables[-1, ..., 4:] = score
    return tables


@pytest.mark.parametrize("shape", [(1, 50), (1, 1, 50), (2, 50)])
@pytest.mark.parametrize("score", [0.895, 0.1])
def test_large_coordinates_do_not_excuse_a_change_of_scores(on, shape, score):
    a, b = (tiny.fixed_outputs(boxes_whose_last_scores_are(x, shape)) for x in (0.9, score))
    assert packcall.compare_outputs(a, b, on=on).passed == (score == 0.895)


@pytest.mark.parametrize("score", [0.895, 0.1])
def test_nor_do_they_in_stored_outputs(score):
    for name, each in ("a.npz", 0.9), ("b.npz", score):
        np.savez(name, y=boxes_whose_last_scores_are(each, (3, 50)))
    assert packcall.compare_outputs("a.npz", "b.npz").passed == (score == 0.895)
