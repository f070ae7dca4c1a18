"""`evaluate` against a plain LiteRT loop that decodes in the same way, and its memory."""

import subprocess
import sys

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from PIL import Image

import packcall

pytestmark = pytest.mark.timeout(900)

MODEL = "mobilenet_v1_0.25_224_quant.tflite"
# A child's ru_maxrss begins at its parent's, which would hide any growth.
PEAK = """import packcall, sys
packcall.evaluate(*sys.argv[1:])
print(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0])"""


def listing(folder, real_models, count):
    """A CSV file of so many photographs, which repeat 50 crops of ImageNet's usual size."""
    photo = Image.open(real_models / "cats_and_dogs.jpg")
    for n in range(50):
        photo.crop((12 * n, 3 * n, 12 * n + 500, 3 * n + 375)).save(folder / f"{n}.jpg")
    paths = [folder / f"{n % 50}.jpg" for n in range(count)]
    (table := folder / f"{count}.csv").write_text("".join(f"{each},283\n" for each in paths))
    return table, paths


def test_against_a_plain_loop(ratio, quick, tmp_path, real_models):
    table, paths = listing(tmp_path, real_models, 20 if quick else 1000)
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
        return packcall.evaluate(real_models / MODEL, table, **options)

    ratio("eval of 1,000 photographs", ours, plain, peer_name="a LiteRT loop", at_most=1.15)
    ours(save_predictions=tmp_path / "y.npz")
    np.testing.assert_array_equal(next(iter(np.load(tmp_path / "y.npz").values())), outputs)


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
