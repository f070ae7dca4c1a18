"""A recipe is stated by someone, found by trial, or asked for. It is never guessed."""

import json
import wave
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import packcall
from modelgen import tiny
from support import pictures
from support.metadata import with_file

pytestmark = [pytest.mark.one_binding, pytest.mark.usefixtures("here")]

ORANGE = Image.new("RGB", (16, 8), (255, 102, 0))
TIMM = {"input_size": [3, 8, 8], "mean": [0.2] * 3, "std": [0.5] * 3, "crop_pct": 0.9}
TRANSFORMERS = {"size": 8, "image_mean": [0.2] * 3, "image_std": [0.5] * 3, "resample": 3}


@pytest.fixture
def onnx(here):
    pytest.importorskip("onnxruntime", reason="needs the onnx extra")
    from modelgen import onnx_models

    Path("m.onnx").write_bytes(onnx_models.mean_colour())
    return onnx_models


def red(on, model="m.onnx", **options):
    """Return the number that the model got for full red, and where the mean came from."""
    found = packcall.run(model, ORANGE, on=on, **options)
    return pytest.approx(found.arrays[0].item(0), abs=1e-4), found.recipe.sources["mean"]


def write(name, document):
    Path(name).write_text(json.dumps(document))


@pytest.mark.usefixtures("onnx")
def test_a_float_model_that_states_nothing_asks_but_can_be_timed(on):
    with pytest.raises(ValueError, match="Give --preset imagenet, signed"):
        red(on)
    assert packcall.bench("m.onnx", ORANGE, runs=1, on=on).samples_ms


@pytest.mark.usefixtures("onnx")
def test_flags_overrule_a_file_which_overrules_the_maker(on):
    write("config.json", {"pretrained_cfg": TIMM | {"interpolation": "bicubic"}, "num_classes": 3})
    assert red(on) == (1.6, "maker")
    Path("m.onnx.packcall.toml").write_text("preset = 'raw'")
    assert red(on) == (255, "file")
    assert red(on, preset="unit") == (1, "flag")
    recipe = packcall.run("m.onnx", ORANGE, on=on).recipe
    assert (recipe.resize, recipe.crop, recipe.filter) == ("crop", 0.9, "bicubic")


@pytest.mark.usefixtures("onnx")
@pytest.mark.parametrize("misfit", [{"num_classes": 10}, {"input_size": [3, 9, 9]}])
def test_another_models_file_in_the_folder_is_passed_over(on, misfit):
    write("config.json", {"pretrained_cfg": TIMM | misfit, "num_classes": 3} | misfit)
    with pytest.raises(ValueError, match="Give --preset"):
        red(on)


@pytest.mark.usefixtures("onnx")
def test_the_files_of_transformers_give_a_recipe_and_names(on):
    write("preprocessor_config.json", TRANSFORMERS)
    write("config.json", {"id2label": dict(enumerate(pictures.COLOURS))})
    assert red(on) == (1.6, "maker")
    assert packcall.run("m.onnx", ORANGE, on=on).outputs[0].top[0].label == "red"


def test_ultralytics_metadata_gives_a_dynamic_size_and_a_letterbox(on, onnx):
    mean = onnx.node("ReduceMean", ["x"], ["y"], axes=[2, 3], keepdims=0)
    ports = [onnx.port("x", ["batch", 3, "height", "width"])], [onnx.port("y", ["batch", 3])]
    model = onnx.model([mean], *ports, names="{0: r, 1: g, 2: b}", stride="32", imgsz="[16, 16]")
    assert red(on, model) == ((255 + 114) / 2 / 255, "model")


@pytest.mark.usefixtures("onnx")
def test_a_stored_result_is_a_recipe(on):
    write("r.json", packcall.run("m.onnx", ORANGE, preset="caffe", crop=0.5, on=on).to_dict())
    assert red(on, recipe="r.json") == (-103.939, "file")


@pytest.mark.usefixtures("onnx")
def test_both_sides_of_a_comparison_get_the_same_numbers_in_any_format(on):
    assert packcall.compare_outputs("m.onnx", tiny.mean_colour(), ORANGE, on=on).outputs


@pytest.fixture
def fussy(onnx):
    """A model that knows a colour only if it gets -1 to 1, blue first, with a set for it."""
    nodes = [
        onnx.node("ReduceMean", ["x"], ["mean"], axes=[2, 3]),
        onnx.node("Sub", ["mean", "wanted"], ["gaps"]),
        onnx.node("ReduceSumSquare", ["gaps"], ["far"], axes=[1, 3], keepdims=0),
        onnx.node("Mul", ["far", "scale"], ["y"]),
    ]
    colours = np.random.default_rng(0).integers(0, 256, (10, 3))
    wanted = (colours[:, ::-1].T / 127.5 - 1)[None, :, :, None].astype("f4")
    ports = [onnx.port("x", [1, 3, 8, 8])], [onnx.port("y", [1, 10])]
    Path("m.onnx").write_bytes(
        onnx.model(nodes, *ports, {"wanted": wanted, "scale": np.float32(-9)})
    )
    for index, colour in enumerate(colours):
        Path(f"set/{index}").mkdir(parents=True)
        for number in range(4):
            Image.new("RGB", (8, 8), tuple(colour)).save(f"set/{index}/{number}.png")


@pytest.mark.usefixtures("fussy")
def test_a_trial_settles_what_is_open_and_recipe_saves_it(on):
    found = packcall.evaluate("m.onnx", "set", on=on)
    assert (found.metrics["top1"], found.recipe.bgr, found.recipe.std[0]) == (1, True, 127.5)
    assert (found.recipe.sources["bgr"], "were tried" in str(found.notes)) == ("trial", True)
    assert packcall.sweep("m.onnx", data="set", runs=1, on=on)[0].recipe == found.recipe
    assert packcall.recipe("m.onnx", data="set", on=on).file == "m.onnx.packcall.toml"
    again = packcall.evaluate("m.onnx", "set", on=on)
    assert (again.metrics, again.trial) == (found.metrics, [])
    assert packcall.run("m.onnx", "set/7/0.png", on=on).outputs[0].top[0].index == 7


@pytest.mark.usefixtures("fussy")
def test_there_is_no_score_if_no_recipe_beats_chance(on):
    for each in Path("set").glob("*/*.png"):
        ORANGE.save(each)
    with pytest.raises(ValueError, match=r"no recipe is clearly above chance.*imagenet"):
        packcall.evaluate("m.onnx", "set", on=on)


def test_a_fixed_batch_is_filled_with_samples(on, onnx):
    mean = onnx.node("ReduceMean", ["x"], ["y"], axes=[2, 3], keepdims=0)
    model = onnx.model([mean], [onnx.port("x", [4, 3, 8, 8])], [onnx.port("y", [4, 3])])
    pictures.class_folders(each=2, names="012")
    found = packcall.evaluate(model, "set", preset="unit", on=on)
    assert (found.samples, found.metrics["top1"]) == (6, 1)
    assert packcall.run(model, ORANGE, preset="unit", on=on).outputs[0].top[0].index == 0
    assert packcall.compare_outputs("m.onnx", model, "set", preset="unit", on=on)


def test_one_raw_logit_is_two_classes(on):
    np.savez("set.npz", x=np.array([[-2], [-0.6], [-0.4], [3]], "f4"), y=[0, 0, 1, 1])
    assert packcall.evaluate(tiny.affine((1, 1)), "set.npz", on=on).metrics["top1"] == 1


def test_an_archive_has_an_array_for_each_input(on, onnx):
    ports = [onnx.port(name, ["batch", "sequence"]) for name in ("ids", "mask", "y")]
    model = onnx.model([onnx.node("Mul", ["ids", "mask"], ["y"])], ports[:2], ports[2:])
    ids, mask = np.tile(np.float32([3, 2, 1]), (3, 1)), np.eye(3, dtype="f4")
    np.savez("set.npz", mask=mask, ids=ids, labels=np.arange(3))
    assert packcall.evaluate(model, "set.npz", on=on).metrics["top1"] == 1


def test_a_long_recording_is_run_in_windows(on):
    pytest.importorskip("soundfile", reason="needs the eval extra")
    with wave.open("long.wav", "wb") as file:
        file.setparams((1, 2, 16_000, 0, "NONE", ""))
        file.writeframes(np.repeat(np.int16([0, 8192, 16384]), 1000).tobytes())
    runs = packcall.run(tiny.affine((1, 1000)), "long.wav", on=on)
    assert [each.outputs[0].mean for each in runs] == [1, 1.5, 2]


def test_a_saved_recipe_does_not_outlive_its_model(on):
    Path("m.tflite").write_bytes(pictures.classifier())
    pictures.class_folders()
    packcall.recipe("m.tflite", data="set", on=on)
    Path("m.tflite").write_bytes(with_file(tiny.mean_colour(), "labels.txt", "a\nb\nc"))
    found = packcall.run("m.tflite", ORANGE, on=on)
    assert (found.outputs[0].top[0].label, "another version" in found.warnings[0]) == ("a", True)
