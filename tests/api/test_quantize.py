"""`quantize`, with the real quantisers."""

import json
import os
import re
import signal
import subprocess
import sys
import zipfile
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

import packcall
from modelgen import tiny
from modelgen._builder import Builder
from packcall import rpc
from packcall._data import _datasets
from packcall._job import Job, Workload
from packcall._quantize._quantisers import QUANTISERS
from packcall._quantize._samples import Labelled
from packcall.cli import main
from support import quantizable
from support.metadata import with_file
from support.quantizable import COLOURS

pytestmark = [pytest.mark.one_binding, pytest.mark.slow, pytest.mark.usefixtures("here")]

QUICK = {"runs": 20, "preset": "unit", "labels": COLOURS}
FORMATS = ["onnx", "tflite"]


def need(kind):
    if not (find_spec(QUANTISERS[kind].module) and find_spec("onnx")):
        pytest.skip("needs the quantize extra")


def write_model(kind="onnx", sensitive=None):
    need(kind)
    Path(name := f"m.{kind}").write_bytes(getattr(quantizable, f"{kind}_model")(sensitive))
    quantizable.pictures("val")
    return name


def command(line, status=0):
    done = CliRunner().invoke(main, ["quantize", *line.split()], catch_exceptions=False)
    assert done.exit_code == status, done.output
    return done.output


def listing():
    return sorted(each.name for each in Path().iterdir())


@pytest.fixture
def one_variant(monkeypatch):
    """Each variant takes a second. These never saturate, on any processor."""
    for kind, only in ("onnx", "uint8, 7-bit weights"), ("tflite", "int8"):
        fewer = QUANTISERS[kind]._replace(variants=lambda operators, only=only: [only])
        monkeypatch.setitem(QUANTISERS, kind, fewer)


@pytest.fixture
def real_sets(real_models):
    if not (folder := real_models.parent / "real").is_dir():
        pytest.skip("needs the trained models and labelled sets beside PACKCALL_TEST_MODELS")
    return folder


@pytest.mark.parametrize("kind", FORMATS)
def test_the_output_is_small_and_needs_no_flags(kind, tmp_path_factory):
    model, output = write_model(kind), f"small.{kind}"
    with rpc.Server(port=0, cache_dir=tmp_path_factory.mktemp("cache")) as server:
        board = f"127.0.0.1:{server.port}"
        found = packcall.quantize(model, "val", output=output, on=board, **QUICK)
    assert found
    assert len(found.candidates) >= 3
    assert found.chosen in found.candidates
    assert found.chosen.size_bytes == Path(output).stat().st_size < found.model.size_bytes / 2
    assert listing() == [model, output, f"{output}.packcall.toml", "val"]
    assert {row.cell.on for row in found.rows} == {board}
    assert str(found).startswith(f"On {server.name}, ")
    (loss,) = found.losses
    assert (loss.metric, loss.held_out, loss.whole_set, loss.original) == ("top1", 0, 0, 1)
    assert "On new data the loss may be up to" in found.warnings[-1]

    scored = packcall.evaluate(output, "val")
    assert (scored.metrics["top1"], scored.trial) == (1, [])
    assert (scored.recipe.std, scored.recipe.sources["std"]) == ((255, 255, 255), "file")
    assert packcall.run(output, "val/green/green0.png").outputs[0].top[0].label == "green"
    with pytest.raises(ValueError, match=f"{output} is quantised already"):
        packcall.quantize(output, "val", output="again")


@pytest.mark.usefixtures("one_variant")
@pytest.mark.parametrize("kind", FORMATS)
def test_one_sensitive_layer_is_left_in_float(kind, on):
    """ONNX Runtime would quantise that lone layer again as it loads the model, if it could."""
    found = packcall.quantize(write_model(kind, "weights"), "val", output="out", on=on, **QUICK)
    assert [x.float_layers for x in found.candidates] == [[], ["conv2"]]
    assert found.candidates[0].loss > 0.3
    assert found.chosen == found.candidates[1]
    assert packcall.evaluate("out", "val", on=on).metrics["top1"] == 1
    assert re.search(r"in float +conv2\n", str(found))


@pytest.mark.usefixtures("one_variant")
@pytest.mark.parametrize("kind", FORMATS)
def test_a_tensor_that_no_scale_holds_has_both_of_its_layers_in_float(kind, on):
    model = write_model(kind, "activations")
    found = packcall.quantize(model, "val", output="out", on=on, **QUICK)
    assert found.candidates[0].loss > 0.3
    assert {"conv2", "conv3"} <= {*found.chosen.float_layers}
    assert packcall.evaluate("out", "val", on=on).metrics["top1"] == 1


@pytest.mark.usefixtures("one_variant")
def test_if_nothing_is_within_the_limit_nothing_is_written():
    pytest.importorskip("matplotlib", reason="needs the report extra")
    model = write_model(sensitive="all")
    Path("labels.txt").write_text("\n".join(COLOURS))
    line = f"{model} val --preset unit --labels labels.txt --output out --report r.html --json"
    printed = command(line, status=1)
    found = json.loads(next(x for x in printed.splitlines() if x.startswith("{")))
    assert (found["chosen"], found["outcome"], found["losses"]) == (None, "failed", [])
    assert found["nearest"]["loss"] == min(each["loss"] for each in found["candidates"]) > 0.01
    assert 0 < len(found["candidates"][-1]["float_layers"]) <= 4
    assert listing() == ["labels.txt", model, "r.html", "val"]
    page = Path("r.html").read_text("utf-8")
    assert f"nothing meets --max-loss 1%. Nearest is {found['nearest']['name']}" in page
    assert "Accuracy against latency" in page


@pytest.mark.usefixtures("one_variant")
def test_without_labels_the_measure_is_agreement(on):
    need("tflite")
    packed = with_file(quantizable.tflite_model("weights"), "labels.txt", "\n".join(COLOURS))
    Path("m.tflite").write_bytes(packed)
    quantizable.pictures("photos", labelled=False)
    stages, asked = [], {"output": "out", "on": on, "preset": "unit", "runs": 20}
    found = packcall.quantize(
        "m.tflite", "photos", progress=lambda x, *_: stages.append(x), **asked
    )
    assert stages[0].startswith("photos has no labels")
    assert [each.metrics["agreement"] == 1 for each in found.candidates] == [False, True]
    assert [(x.metric, x.held_out, x.interval[0]) for x in found.losses] == [("agreement", 0, 0)]
    assert "photos has no labels" in str(found)
    with zipfile.ZipFile("out") as archive:
        assert archive.read("labels.txt").decode().split() == COLOURS


@pytest.mark.usefixtures("one_variant")
@pytest.mark.parametrize("has_signature", [False, True])
def test_a_tflite_models_ports_keep_their_order_and_type(has_signature, on):
    need("tflite")
    rng, graph = np.random.default_rng(0), (model := Builder()).graph()
    z, a = (graph.input(name, (1, 1, 8)) for name in "za")
    y, b = (graph.output(name, (1, 1, 8)) for name in "yb")
    for source, made in (z, y), (a, b):
        matrix = graph.constant(rng.normal(size=(8, 8)).astype("float32"))
        graph.op(
            "FULLY_CONNECTED", [source, matrix], [made], "FullyConnectedOptions", keepNumDims=1
        )
    if has_signature:
        graph.signature("run", {"a": a, "z": z}, {"second": b, "first": y})
    Path("m.tflite").write_bytes(model.build())
    Path("arrays").mkdir()
    for number in range(8):
        small, large = rng.uniform(-1, 1, (2, 1, 1, 8)).astype("float32")
        np.savez(f"arrays/{number}.npz", z=small, a=100 * large)
    asked = {"output": "out", "task": "none", "on": on, "runs": 20}
    assert packcall.quantize("m.tflite", "arrays", **asked)
    before, after = (packcall.run(x, "arrays/0.npz", on=on) for x in ("m.tflite", "out"))
    for position, array in enumerate(after.arrays):
        assert array.dtype == "float32"
        assert np.corrcoef(array.ravel(), before.arrays[position].ravel())[0, 1] > 0.97
    for name in ("first", "second") if has_signature else "yb":
        assert np.corrcoef(after.arrays[name].ravel(), before.arrays[name].ravel())[0, 1] > 0.97


def test_a_model_of_matrix_products_has_a_dynamic_candidate(on):
    """Its outputs are in no known layout, so their cosine is the measure."""
    need("onnx")
    from modelgen.onnx_models import model, node, port

    rng = np.random.default_rng(0)
    nodes = [node("Sub", ["b", "a"], ["x"]), node("MatMul", ["x", "w"], ["y"])]
    ports = [port(name, [1, 5, 64]) for name in "bay"]
    constants = {"w": rng.normal(size=(64, 64)).astype("float32")}
    Path("m.onnx").write_bytes(model(nodes, ports[:2], ports[2:], constants))
    Path("arrays").mkdir()
    for number in range(16):
        a, b = rng.normal(size=(2, 1, 5, 64)).astype("float32")
        np.savez(f"arrays/{number}.npz", a=a, b=100 * b)
    found = packcall.quantize("m.onnx", "arrays", output="out", on=on, runs=20)
    assert "dynamic" in [each.name for each in found.candidates]
    with np.load("arrays/0.npz") as arrays:
        wanted = ((arrays["b"] - arrays["a"]) @ constants["w"]).ravel()
    got = packcall.run("out", "arrays/0.npz", on=on).arrays["y"].ravel()
    assert np.corrcoef(wanted, got)[0, 1] > 0.99
    assert 0 < found.losses[0].held_out < 0.01
    assert "mean" not in Path("out.packcall.toml").read_text()


@pytest.mark.usefixtures("one_variant")
def test_the_samples_held_out_neither_calibrate_nor_choose(on):
    onnx = pytest.importorskip("onnx", reason="needs the onnx extra")
    model = write_model()
    job = Job.of(Path(model), (), QUICK)
    held_out = Labelled(Workload(job), Path("val")).held_out
    for path in map(str, Path("val").glob("*/*")):
        pixels = np.asarray(Image.open(path))
        # Those held out are brighter, and have the colour of another class.
        Image.fromarray(np.roll(pixels, 1, 2) if path in held_out else pixels // 2).save(path)
    found = packcall.quantize(model, "val", output="out", on=on, allow_undecided=True, **QUICK)
    assert (found.original.metrics["top1"], found.losses[0].original) == (1, 0.5)
    constants = {x.name: x for x in onnx.load("out").graph.initializer}
    scale = onnx.numpy_helper.to_array(constants["image_scale"])
    assert 255 * scale == pytest.approx(124 / 255)  # The recipe's tensors, of the darker half.


@pytest.mark.usefixtures("one_variant")
def test_what_is_left_out_or_undecided_passes_only_if_allowed(on):
    model = write_model()
    Path("val/red/notes.pdf").write_text("no picture")
    asked = {"output": "out", "on": on, "results": "r.jsonl", **QUICK}
    found = packcall.quantize(model, "val", **asked)
    assert (found.outcome, found.candidates, bool(found)) == ("incomplete", [], False)
    assert re.search(r"notes\.pdf.*--allow-skipped", found.failures[0])
    asked |= {"allow_skipped": True, "limit": 20}
    found = packcall.quantize(model, "val", **asked)
    assert (found.outcome, found.chosen, Path("out").exists()) == ("undecided", None, False)
    assert packcall.quantize(model, "val", allow_undecided=True, **asked).file == "out"
    # The whole set's original, and then the part's original and candidate, were measured once.
    assert len(packcall.load_results("r.jsonl")) == 3


@pytest.mark.usefixtures("one_variant")
def test_an_original_that_only_guesses_proves_nothing(on):
    """With a wrong recipe, it has no accuracy for a candidate to lose."""
    asked = {**QUICK, "output": "out", "on": on, "preset": None, "mean": "-1e6,0,0", "std": "1"}
    found = packcall.quantize(write_model(), "val", **asked)
    assert (found.outcome, found.chosen, Path("out").exists()) == ("undecided", None, False)
    assert "m.onnx is itself not clearly better than guessing" in found.failures[0]


@pytest.mark.usefixtures("one_variant")
def test_a_mistake_in_a_later_command_leaves_a_search_to_resume(on):
    def interrupt(stage, *_):
        if stage.startswith("Checking"):
            raise KeyboardInterrupt

    model, asked = write_model(), {"output": "out", "on": on, **QUICK}
    with pytest.raises(KeyboardInterrupt):
        packcall.quantize(model, "val", progress=interrupt, **asked)
    with pytest.raises(ValueError, match="no core 999"):
        packcall.quantize(model, "val", cpus="999", **asked)
    assert len(packcall.load_results("out.packcall-search.jsonl")) == 2


@pytest.mark.usefixtures("one_variant")
def test_a_recipe_that_was_set_aside_is_named(on):
    Path("m.onnx.packcall.toml").write_text('preset = "raw"\nsha256 = "0"')
    found = packcall.quantize(write_model(), "val", output="out", on=on, **QUICK)
    assert "was saved for another version of the model" in found.warnings[0]


def test_the_same_command_resumes_after_a_kill():
    model = write_model()
    Path("labels.txt").write_text("\n".join(COLOURS))
    line = f"{model} val --preset unit --labels labels.txt --output out.onnx"
    started = [sys.executable, "-m", "packcall", "quantize", *line.split()]
    environment = {**os.environ, "TMPDIR": str(Path.cwd())}
    with subprocess.Popen(started, stderr=subprocess.PIPE, text=True, env=environment) as process:
        first = next(each for each in process.stderr if each.startswith("uint8: "))
        process.send_signal(signal.SIGKILL)
    assert not Path("out.onnx").exists()
    printed = command(line)
    assert f"has {model} already" in printed
    assert "has uint8 already" in printed
    assert first in printed
    assert "has int8 already" not in printed
    assert not list(Path().glob("*.jsonl"))


@pytest.mark.usefixtures("one_variant")
def test_only_our_own_model_is_replaced_and_other_data_is_measured_again(on):
    model, stages = write_model(), []
    asked = {"output": "out", "on": on, "results": "r.jsonl", **QUICK}
    assert packcall.quantize(model, "val", **asked)
    quantizable.pictures("val", each=9)
    assert packcall.quantize(model, "val", progress=lambda x, *_: stages.append(x), **asked)
    assert "Timing" in stages
    assert not [each for each in stages if "already" in each]
    Path("out").write_bytes(Path("out").read_bytes() + b"edited")
    with pytest.raises(ValueError, match="out, which is not marked as a model"):
        packcall.quantize(model, "val", **asked)
    for source in model, "val/red/red0.png":
        with pytest.raises(ValueError, match="one of this command's inputs"):
            packcall.quantize(model, "val", **{**asked, "output": source, "force": True})


@pytest.mark.usefixtures("one_variant")
def test_a_model_that_cannot_be_quantised_is_refused_with_the_cause():
    need("tflite")
    from modelgen.onnx_models import affine, model, node, port

    Path("arrays").mkdir()
    for number in range(4):
        np.save(f"arrays/{number}.npy", np.full((1, 4), number, "float32"))
    ports = [port("x", [1, 4])], [port("y", [1, 1])]
    square = [node("Transpose", ["x"], ["t"]), node("MatMul", ["x", "t"], ["y"])]
    twins = quantizable.tflite_model().replace(b"conv1", b"conv2")
    quantizable.pictures("val")
    for content, data, cause in [
        (affine(), "arrays", "has no convolution or matrix product"),
        (model(square, *ports), "arrays", "left every weight in float"),
        (twins, "val --preset unit", "ai-edge-quantizer exited .*conv2.* not unique"),
        (tiny.mean_colour(), "val", "is quantised already"),
        (tiny.calculator(), "val", "has several signatures"),
    ]:
        Path("m").write_bytes(content)
        assert re.search(f"Error: m .*{cause}", command(f"m {data} --output out", status=1))
        assert listing() == ["arrays", "m", "val"]


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("val", 2, "give --output"),
        ("val --output m.tflite", 2, "is an ONNX model, and will stay one"),
        ("val --output out --max-loss 1", 2, "needs a percent sign"),
        ("val --output out --max-loss -1%", 2, "--max-loss"),
        ("val --output nowhere/out", 2, "there is no folder nowhere"),
        ("few --output out", 1, "only 3 samples"),
        ("val/red --output out --label-offset 1", 2, "val/red has none"),
        ("val/red --output out", 1, "Give --preset"),
    ],
)
def test_bad_arguments_are_refused_before_a_board_is_needed(line, status, message):
    quantizable.pictures("few", each=1)
    with rpc.Tracker(port=0) as tracker:
        board = f"--on absent --wait-for-key --tracker 127.0.0.1:{tracker.port}"
        assert message in command(f"{write_model()} {line} {board}", status)


def test_a_missing_quantiser_is_named_with_its_extra(monkeypatch):
    monkeypatch.setitem(QUANTISERS, "tflite", QUANTISERS["tflite"]._replace(module="absent"))
    Path("m.tflite").write_bytes(quantizable.tflite_model())
    assert "`quantize` extra" in command("m.tflite val --output out", status=1)


@pytest.mark.usefixtures("one_variant")
def test_a_trained_detector_keeps_its_boxes_and_its_masks(real_sets, on):
    need("onnx")
    pytest.importorskip("pycocotools", reason="needs the eval extra")
    model, data = real_sets / "shapes/segment.onnx", real_sets / "shapes/segment/data.yaml"
    found = packcall.quantize(model, data, output="out", max_loss="5%", on=on, runs=20)
    assert found.chosen.size_bytes < found.model.size_bytes / 2
    before, after = (packcall.evaluate(each, data, on=on).metrics for each in (model, "out"))
    assert [each.metric for each in found.losses] == ["map", "mask_map"]
    for each in found.losses:
        assert each.whole_set == pytest.approx(before[each.metric] - after[each.metric], abs=1e-6)
        assert each.whole_set <= 0.05


@pytest.mark.usefixtures("one_variant")
def test_a_trained_tflite_classifier_has_its_recipe_found_and_saved(real_models, real_sets, on):
    need("tflite")
    model, data = real_models / "mobilenet_v1_0.25_224_float.tflite", real_sets / "imagenet250"
    asked = {"label_offset": 1, "on": on}
    found = packcall.quantize(model, data / "labels.csv", output="out", max_loss="8%", **asked)
    assert found.chosen.size_bytes < found.model.size_bytes / 3
    assert found.recipe.sources["resize"] == "trial"
    top1, (loss,) = (
        packcall.evaluate("out", data / "labels.csv", **asked).metrics["top1"],
        found.losses,
    )
    assert top1 == pytest.approx(loss.original - loss.whole_set)
    assert top1 > 0.5


def test_the_candidates_share_one_reading_of_the_set(on, monkeypatch, one_variant):
    model, reads, real = write_model(), [], _datasets.read_dataset
    monkeypatch.setattr(_datasets, "read_dataset", lambda *args: reads.append(args) or real(*args))
    assert packcall.quantize(model, "val", output="small.onnx", on=on, **QUICK)
    assert len(reads) == 1
