"""A model with one byte changed either works, or gets a quick error that names its file."""

import math

import numpy as np
import pytest

import packcall
from modelgen import Builder, tiny
from packcall import ModelError
from support import formats
from support.metadata import with_file, with_metadata

pytestmark = pytest.mark.one_binding

# This runs in a process of its own, with 2 GiB more than it starts with, and 10 s for each file.
FUZZ = """
    import os, random, resource, signal, sys
    from pathlib import Path
    import psutil
    import packcall

    def inspect():
        str(packcall.inspect(path, layers=True))

    def run():
        ports = packcall.inspect(path).inputs
        if [each.shape[1:] for each in ports] == [(3, 8, 8)]:
            str(packcall.run(path, "zeros", on=session))
            str(packcall.bench(path, runs=1, warmup=0, profile=True, on=session))
            str(packcall.compare_outputs(path, path, layers=True, on=session))

    use, count, *originals = globals()[sys.argv[1]], int(sys.argv[2]), *map(Path, sys.argv[3:])
    packcall.inspect(originals[0])
    resource.setrlimit(resource.RLIMIT_AS, [psutil.Process().memory_info().vms + (2 << 30)] * 2)
    path, rng, refused = originals[0].with_name("damaged"), random.Random(0), 0
    with packcall.rpc.local_session() as session:
        for _ in range(count):
            content = bytearray(rng.choice(originals).read_bytes())
            at = rng.randrange(len(content))
            content[at] = rng.choice([0, 127, 128, 255, content[at] ^ 1 << rng.randrange(8)])
            path.write_bytes(content)
            signal.alarm(10)
            try:
                use()
            except packcall.ModelError as error:
                assert str(path) in str(error), error
                refused += 1
            except ValueError as error:
                assert "found no inner tensor" in str(error), error
    print(refused / count)
"""


def share_refused(folder, contents, use, count):
    paths = [folder / f"{number}.model" for number in range(len(contents))]
    for path, content in zip(paths, contents):
        path.write_bytes(content)
    return float(formats.python(FUZZ, use, count, *paths))


@pytest.mark.slow
@pytest.mark.parametrize(("use", "count"), [("inspect", 1000), ("run", 150)])
def test_an_onnx_file_with_a_byte_changed(tmp_path, use, count):
    models = formats.onnx_models()
    contents = [models.convnet(channels=1, task="classify", names="{0: 'a', 1: 'b', 2: 'c'}")]
    contents += [formats.quantised(models.residual(), x, tmp_path) for x in ("QDQ", "QOperator")]
    assert 0.1 < share_refused(tmp_path, contents, use, count) < 0.9


@pytest.mark.slow
def test_a_tflite_file_with_a_byte_changed(tmp_path):
    noted = with_metadata(tiny.mean_colour(), label_files=["l.txt"], calibration=("c.csv", 1, 0.1))
    files = {"l.txt": "a\nb\nc", "c.csv": "1,2,3\n\n1,2,3,4", "metadata.json": '{"task": "pose"}'}
    for name, text in files.items():
        noted = with_file(noted, name, text)
    contents = [noted, tiny.detector(), tiny.calculator()]
    assert 0.1 < share_refused(tmp_path, contents, "inspect", 1000) < 0.9


@pytest.mark.slow
@pytest.mark.parametrize("name", [b"relu0", b"Relu0", b"dense", b"image", b"pads", b"MatMul"])
def test_each_command_refuses_a_name_that_is_not_utf8(tmp_path, name):
    path = tmp_path / "m.onnx"
    path.write_bytes(formats.onnx_models().convnet().replace(name, b"\xe9" + name[1:]))
    for verb, args in [
        (packcall.inspect, []),
        (packcall.run, ["zeros"]),
        (packcall.bench, []),
        (packcall.compare_outputs, [path]),
    ]:
        with pytest.raises(ModelError, match=r"m\.onnx .* has a name that is not UTF-8"):
            verb(path, *args)


@pytest.mark.slow
def test_a_vector_that_damage_made_huge_takes_no_memory_to_inspect(tmp_path):
    models = formats.onnx_models()
    nodes = [models.node("ConstantOfShape", ["n"], ["z"]), models.node("Add", ["z", "x"], ["y"])]
    ports = [models.port("x", [1])], [models.port("y", [None])]
    (tmp_path / "m.onnx").write_bytes(models.model(nodes, *ports, {"n": np.int64([127 << 16])}))
    code = """
        import sys, packcall, packcall.runtime._system as system
        packcall.inspect(sys.argv[1])
        print(system.peak_rss_bytes())
    """
    assert int(formats.python(code, tmp_path / "m.onnx")) < 300 << 20


@pytest.mark.parametrize(
    ("port", "fault"),
    [
        ({"dtype": "uint8", "scale": 1, "zero_point": 256}, "zero point that cannot be"),
        ({"dtype": "int8", "scale": 1, "zero_point": -129}, "zero point that cannot be"),
        ({"dtype": "int8", "scale": math.nan}, "a scale or a zero point"),
        ({"shape": (1 << 29,)}, "over the limit of 2 GiB"),
    ],
)
def test_an_input_that_cannot_exist_is_refused_before_it_is_made(tmp_path, port, fault):
    graph = (model := Builder()).graph()
    graph.also_output(graph.input("x", **{"shape": (1,)} | port))
    (tmp_path / "m.tflite").write_bytes(model.build())
    with pytest.raises(ModelError, match=rf"m\.tflite .*{fault}"):
        packcall.run(tmp_path / "m.tflite", "zeros")
