"""Trained models give their makers' own scores with no flags."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

import packcall

pytestmark = [pytest.mark.one_binding, pytest.mark.slow, pytest.mark.timeout(300)]

# These are from Ultralytics 8.4.190's `val`, but for the first model and the masks, which `val`
# scores at a quarter of the input's size. Theirs are from its `predict` with every class of a box,
# as in `val`, scored by pycocotools.
SCORES = [
    ("yolov8n_int8_224.tflite", "coco48/instances.json", {"map": 28.05, "map50": 41.96}),
    ("shapes/segment.onnx", "shapes/segment/data.yaml", {"map": 55.1, "mask_map": 66.6}),
    ("shapes/obb.onnx", "shapes/obb/data.yaml", {"map": 60.8}),
    ("shapes/pose.onnx", "shapes/pose/data.yaml", {"map": 70.9, "keypoint_map": 17.3}),
]


@pytest.fixture(scope="module")
def real(real_models):
    for module in "onnxruntime", "pycocotools":
        pytest.importorskip(module, reason="needs the onnx and eval extras")
    return real_models.parent / "real"


@pytest.fixture(scope="module")
def resnet(real, tmp_path_factory):
    """timm's ResNet-18 from Hugging Face, beside its config.json."""
    for module in "huggingface_hub", "safetensors":
        pytest.importorskip(module, reason=f"needs {module}")
    folder = tmp_path_factory.mktemp("resnet")
    subprocess.run([sys.executable, real.parent / "tools/resnet18.py", folder], check=True)
    return folder / "resnet18.onnx"


@pytest.fixture(scope="module", params=["here", "on a server"])
def place(request):
    if request.param == "here":
        yield None
    else:
        with packcall.rpc.Server(port=0, cache_size=0) as server:
            yield f"127.0.0.1:{server.port}"


@pytest.mark.parametrize(("model", "data", "scores"), SCORES)
def test_a_detector(real, place, model, data, scores):
    found = packcall.evaluate(real / model, real / data, on=place)
    assert {name: 100 * found.metrics[name] for name in scores} == pytest.approx(scores, abs=0.5)
    assert (found.trial, found.skipped, found.warnings) == ([], [], [])


def test_a_classifier_beside_its_makers_file(real, resnet, place):
    found = packcall.evaluate(resnet, real / "imagenet250/labels.csv", on=place)
    assert (found.metrics["top1"], found.recipe.sources["mean"]) == (0.804, "maker")


@pytest.mark.usefixtures("here")
@pytest.mark.parametrize(("name", "mean"), [("resnet", 123.675), ("mobilenet", 127.5)])
def test_a_trial_finds_what_a_bare_model_wants(real, real_models, request, name, mean):
    if name == "resnet":
        shutil.copy(request.getfixturevalue("resnet"), "model")
    else:
        content = (real_models / "mobilenet_v1_0.25_224_float.tflite").read_bytes()
        Path("model").write_bytes(content.replace(b"TFLITE_METADATA", b"UNREAD_METADATA"))
    picture = Image.open(real_models / "cat.bmp")
    with pytest.raises(ValueError, match="packcall recipe"):
        packcall.run("model", picture)
    found = packcall.recipe("model", data=real / "imagenet250/labels.csv")
    assert (found.recipe.mean[0], found.recipe.bgr) == (mean, False)
    assert sum(each.samples for each in found.trial) <= 5 * 250
    assert packcall.run("model", picture).recipe.mean == found.recipe.mean
