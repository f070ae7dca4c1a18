"""A sweep reuses a row only if the model, the data, the options and the board's software match."""

import json
from pathlib import Path

import numpy as np
import pytest

import packcall
from modelgen import tiny
from support import pictures

pytestmark = [pytest.mark.one_binding, pytest.mark.usefixtures("files")]


@pytest.fixture
def files(here):
    Path("m.tflite").write_bytes(pictures.classifier())
    pictures.class_folders()


@pytest.fixture
def sweep(on):
    def run(**options):
        return packcall.sweep("m.tflite", on=on, runs=1, results="r.jsonl", **options)

    return run


@pytest.mark.parametrize("package", ["packcall", "numpy"])
def test_a_row_from_other_software_is_measured_again(sweep, package):
    assert (sweep().ran, sweep().ran) == (1, 0)
    row = json.loads(Path("r.jsonl").read_text())
    row["board"]["versions"][package] = "0.0.1"
    Path("r.jsonl").write_text(json.dumps(row) + "\n")
    assert (sweep().ran, sweep().ran, len(packcall.load_results("r.jsonl"))) == (1, 0, 1)


def test_the_same_bytes_in_another_shape_are_other_data(sweep):
    x = np.array([pictures.of_class(each, (4, 16)) for each in range(3)])
    np.savez("set.npz", x=x, y=np.arange(3))
    assert (sweep(data="set.npz").ran, sweep(data="set.npz").ran) == (1, 0)
    np.savez("set.npz", x=x.reshape(3, 8, 8, 3), y=np.arange(3))
    assert sweep(data="set.npz").ran == 1


def test_a_recipe_beside_the_model_is_part_of_a_cell(sweep):
    assert sweep(data="set")[0].accuracy.metrics["top1"] == 1
    Path("m.tflite.packcall.toml").write_text("bgr = true")
    assert sweep(data="set")[0].accuracy.metrics["top1"] == pytest.approx(1 / 3)


def test_data_that_changed_during_a_sweep_leaves_no_score(sweep):
    def change(*_):
        pictures.save("set/red/0.png", 1)

    (row,) = sweep(data="set", progress=change)
    assert "changed" in row.error.message
    pictures.save("set/red/0.png", 0)
    assert sweep(data="set")[0].accuracy.metrics["top1"] == 1


@pytest.mark.parametrize("folder", ["red", "blue", "pink"], ids=["used", "empty", "new"])
def test_a_picture_that_is_added_during_a_sweep_leaves_no_score(sweep, folder):
    Path("set/blue/0.png").unlink()
    (row,) = sweep(data="set", progress=lambda *_: pictures.save(f"set/{folder}/1.png", 0))
    assert "changed" in row.error.message


def test_a_picture_that_is_renamed_before_its_cell_is_still_scored(sweep):
    def rename(*_):
        for each in Path("set/red").glob("0.png"):
            each.rename("set/red/1.png")

    assert sweep(data="set", progress=rename)[0].accuracy.samples == 3


def test_an_interrupted_redo_does_not_resume_with_old_rows(sweep):
    sweep(threads=[1, 2, 3])

    def interrupt(_, done, __):
        if done == 1:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        sweep(threads=[1, 2, 3], redo="all", progress=interrupt)
    redone = len(Path("r.jsonl").read_text().splitlines()) - 3
    assert 1 <= redone < 3
    assert sweep(threads=[1, 2, 3]).ran == 3 - redone


def test_a_row_scored_on_labels_since_corrected_is_not_the_best(sweep):
    sweep(data="set")
    shown = {"results": "r.jsonl", "min": {"top1": 0.9}}
    assert packcall.sweep(**shown).choice.rankings[0].best == 0
    Path("set/red/0.png").rename("set/blue/1.png")
    assert packcall.sweep(**shown).choice.rankings[0].best is None


def best_in_the_file(**options):
    return packcall.sweep(results="r.jsonl", min={"top1": 0.9}, **options).choice.rankings[0].best


def test_a_replaced_model_is_not_the_best(sweep):
    sweep(data="set")
    Path("m.tflite").write_bytes(tiny.fixed_outputs(np.array([[1, 0, 0]])))
    sweep(data="set")
    assert best_in_the_file() is None


def test_rows_on_different_data_prove_no_best(sweep, on):
    sweep(data="set")
    Path("n.tflite").write_bytes(tiny.fixed_outputs(np.array([[1, 0, 0]])))
    pictures.class_folders("easy", names="0")
    packcall.sweep("n.tflite", data="easy", runs=1, results="r.jsonl", on=on)
    assert best_in_the_file() is None
    assert best_in_the_file(allow_undecided=True) is not None


def test_a_row_is_stale_once_the_recipe_beside_its_model_changes(sweep):
    Path("m.tflite.packcall.toml").write_text("bgr = false")
    sweep(data="set")
    assert best_in_the_file() == 0
    Path("m.tflite.packcall.toml").write_text("bgr = true")
    assert best_in_the_file() is None


@pytest.mark.parametrize(("tags", "is_named"), [((None, None), False), (("old", "new"), True)])
def test_a_replaced_model_is_not_the_best_unless_a_tag_keeps_it_apart(sweep, tags, is_named):
    for size, tag in zip((4, 400_000), tags):
        Path("m.tflite").write_bytes(tiny.affine((1, size)))
        sweep(tag=tag)
    old, new = (row.latency_ms.median for row in packcall.load_results("r.jsonl"))
    choice = packcall.sweep(results="r.jsonl", max_latency=(old + new) / 2).choice
    assert choice.passed == is_named
