"""Which engine runs a model, and what is said about it."""

import os
import sys
from types import SimpleNamespace

import pytest

from modelgen import Builder, tiny
from packcall import ModelError
from packcall.runtime import tflite
from support.oracle import assert_same, noise


@pytest.mark.native
def test_auto_prefers_the_native_engine():
    assert tflite.create(tiny.affine()).engine == "native"


@pytest.mark.native
def test_the_native_engine_imports_no_runtime(python, saved):
    code = """
        import sys
        from packcall.runtime import tflite
        tflite.create(sys.argv[1])
        print([name for name in sys.modules if "litert" in name])
    """
    assert python(code, saved(tiny.affine())) == "[]\n"


def passing_through():
    builder = Builder()
    graph = builder.graph()
    x, y = graph.input("x", (2,)), graph.output("y", (2,))
    graph.op("NEG", [x], [y])
    graph.also_output(x)
    graph.also_output(y)
    return builder.build()


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (tiny.running_total(), "keeps state in variable tensors"),
        (tiny.nonzero(), "known only during a run"),
        (tiny.identity((1,) * 9), "more than 8 dimensions"),
        (tiny.identity((2,), "complex128"), "complex128"),
        (passing_through(), "share a tensor or a name"),
    ],
    ids=["variables", "shapes", "rank", "type", "shared"],
)
def test_auto_says_why_it_passed_over_the_native_engine(content, reason):
    model = tflite.create(content)
    assert model.engine == "interpreter"
    assert reason in model.engine_note
    with pytest.raises(ModelError, match=reason):
        tflite.create(content, engine="native")


def test_one_tensor_as_several_ports():
    x = noise((2,))
    assert_same(tflite.create(passing_through())(x), [-x, x, -x])


@pytest.mark.slow
@pytest.mark.parametrize(
    "outputs",
    [[("p", 0)], [("p", 0), ("q", 0)], [("p", 0), ("p", 1)], [("p", 0), ("q", 1), ("r", 1)]],
    ids=["left out", "named twice", "one name", "spare name"],
)
def test_a_signature_that_does_not_match_its_graph(python, saved, outputs):
    builder = Builder()
    graph = builder.graph()
    x, ys = graph.input("x", (1,)), [graph.output(name, (1,)) for name in "yz"]
    graph.op("NEG", [x], ys[:1])
    graph.op("SQUARE", [x], ys[1:])
    entries = [(name, ys[position]) for name, position in outputs]
    graph.signature("main", {"x": x}, SimpleNamespace(items=lambda: entries))
    code = """
        import sys, numpy as np
        from packcall.runtime import tflite
        model = tflite.create(sys.argv[1])
        print(*model(np.float32([3])), model.engine_note)
    """
    said = python(code, saved(builder.build()))
    assert said.startswith("[-3.] [9.]")
    assert "one name of its own" in said


@pytest.mark.slow
@pytest.mark.parametrize(
    ("version", "library", "reason"),
    [
        ("9.0.0", b"", "2.4.1, and this is 9.0.0"),
        (None, b"", "is unknown. Keep the __init__.py"),
        ("2.4.1", b"no library", "libLiteRt.so: "),
        ("2.4.1", None, "there is no"),
    ],
    ids=["untested", "no version", "damaged", "missing"],
)
def test_a_litert_that_cannot_be_trusted_is_not_used(python, saved, version, library, reason):
    model = saved(tiny.affine())
    if version:
        saved(f'__version__ = "{version}"\n'.encode(), "__init__.py")
    if library is not None:
        saved(library, "libLiteRt.so")
    code = """
        import sys
        from packcall.runtime import tflite
        model = tflite.create(sys.argv[1])
        print(model.engine, model.engine_note)
    """
    said = python(code, model, PACKCALL_LITERT_LIBRARY=str(model.with_name("libLiteRt.so")))
    assert said.startswith("interpreter the native engine is unavailable")
    assert reason in said


def test_without_a_runtime_a_model_can_only_be_inspected(python, saved):
    code = """
        import sys, packcall
        sys.modules["ai_edge_litert"] = sys.modules["tflite_runtime"] = None
        from packcall.runtime import tflite
        print(tflite.inspect(sys.argv[1]).operators)
        try:
            tflite.create(sys.argv[1])
        except packcall.ModelError as error:
            print(error)
    """
    assert python(code, saved(tiny.affine())).startswith("{'ADD': 2}\nno TFLite runtime")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_num_threads_reaches_the_runtime(engine):
    """LiteRT ignores an option that it does not know, without a word."""
    before = set(os.listdir("/proc/self/task"))
    model = tflite.create(tiny.affine(), num_threads=4, engine=engine)
    model(noise((1, 4)))
    assert len(set(os.listdir("/proc/self/task")) - before) >= 3
