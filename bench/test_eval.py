"""`evaluate` against plain LiteRT loops, its bytes on a link, and its memory."""

import subprocess
import sys

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from PIL import Image

import packcall
from packcall import rpc
from support.proxy import Proxy

pytestmark = pytest.mark.timeout(900)

MODEL = "mobilenet_v1_0.25_224_quant.tflite"
# A child's ru_maxrss begins at its parent's, which would hide any growth.
PEAK = """import packcall, sys
packcall.evaluate(*sys.argv[1:], resize="stretch", bgr=False)
print(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0])"""


def listing(folder, real_models, count, size=(500, 375)):
    """A CSV file of so many photographs, which repeat some crops. ImageNet's are of this size."""
    photo, crops = Image.open(real_models / "cats_and_dogs.jpg"), min(count, 50)
    for n in range(crops):
        crop = photo.crop((12 * n, 3 * n, 12 * n + 500, 3 * n + 375))
        crop.resize(size, Image.Resampling.BILINEAR).save(folder / f"{n}.jpg")
    paths = [folder / f"{n % crops}.jpg" for n in range(count)]
    (table := folder / f"{count}.csv").write_text("".join(f"{each},283\n" for each in paths))
    return table, paths


@pytest.mark.parametrize(
    ("name", "count", "size", "target"),
    [
        ("1,000 photographs", 1000, (500, 375), 1.15),
        ("40 photographs of 12 megapixels", 40, (4000, 3000), 0.6),
    ],
)
def test_against_a_plain_loop(ratio, quick, tmp_path, real_models, name, count, size, target):
    table, paths = listing(tmp_path, real_models, count // 20 if quick else count, size)
    outputs = []

    def plain():
        interpreter = Interpreter(str(real_models / MODEL), num_threads=1)
        interpreter.allocate_tensors()
        (given,), (scores,) = interpreter.get_input_details(), interpreter.get_output_details()
        outputs.clear()
        for path in paths:
            image = Image.open(path).convert("RGB").resize((224, 224), Image.Resampling.LANCZOS)
            interpreter.set_tensor(given["index"], np.asarray(image)[None])
            interpreter.invoke()
            outputs.append(interpreter.get_tensor(scores["index"]))

    def ours(**options):
        """With the whole recipe stated, there is no trial."""
        return packcall.evaluate(real_models / MODEL, table, resize="stretch", bgr=False, **options)

    ratio(f"eval of {name}", ours, plain, peer_name="a LiteRT loop", at_most=target)
    ours(save_predictions=tmp_path / "y.npz")
    np.testing.assert_array_equal(next(iter(np.load(tmp_path / "y.npz").values())), outputs)


def test_a_sweep_decodes_a_set_once(ratio, quick, tmp_path, real_models):
    table, _ = listing(tmp_path, real_models, 2 if quick else 20, (4000, 3000))
    models = [tmp_path / f"{n}.tflite" for n in range(4)]
    for n, path in enumerate(models):
        path.write_bytes((real_models / MODEL).read_bytes() + bytes(n))

    def sweep(*paths):
        return lambda: packcall.sweep(*paths, data=table, runs=1, resize="stretch", bgr=False)

    name = "sweep --data of 4 models on 12-megapixel photographs"
    ratio(name, sweep(*models), sweep(models[0]), peer_name="that of one", at_most=1.5)


@pytest.mark.parametrize(
    ("model", "label", "target"),
    [
        ("../real/yolov8n_int8_224.tflite", [(15, 0, 0, 99, 99)], 0.17),
        ("deeplabv3.tflite", np.zeros((375, 500), int), 0.1),
        ("mobilenet_v1_0.25_224_float.tflite", 283, 0.26),
    ],
    ids=["YOLOv8n", "DeepLab", "a float MobileNet"],
)
def test_bytes_on_the_link(figure, request, tmp_path, real_models, model, label, target):
    _, paths = listing(tmp_path, real_models, 12)

    def carried(count):
        with Proxy(server.port) as link:
            samples, on = [(each, label) for each in paths[:count]], f"127.0.0.1:{link.port}"
            packcall.evaluate(real_models / model, samples, resize="stretch", bgr=False, on=on)
            return sum(len(data) for _, data in link.traffic)

    with rpc.Server(port=0, cache_dir=tmp_path / "cache") as server:
        carried(1)  # This puts the model in the board's cache.
        each = (carried(12) - carried(2)) / 10
    ports = packcall.inspect(real_models / model)
    whole = sum(4 * np.prod(x.shape) for x in (*ports.inputs, *ports.outputs))
    name = f"eval's bytes for a sample of {request.node.callspec.id}"
    figure(name, each / whole, "x its tensors'", at_most=target, detail=f"{each / 1e3:.0f} KB")


def test_memory_does_not_grow_with_the_set(figure, quick, tmp_path, real_models):
    def peak(count):
        table, _ = listing(tmp_path, real_models, count)
        return int(
            subprocess.check_output([sys.executable, "-c", PEAK, real_models / MODEL, table])
        )

    few = 2 if quick else 1000
    figure(
        "eval's memory for 10,000 photographs", peak(10 * few) / peak(few), "x 1,000's", at_most=1.2
    )
