"""The verbs, as a notebook or a pytest file calls them."""

import inspect
import json
import pickle
import subprocess
import sys
from pathlib import Path

import click
import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

import packcall
from modelgen import tiny
from packcall import results, rpc
from packcall.cli import main

pytestmark = pytest.mark.one_binding

X = np.arange(4, dtype=np.float32).reshape(1, 4)
ONLY_FLAGS = "as_json", "markdown", "detailed_status", "timings"  # They choose a verb or a form.


@pytest.fixture(scope="module")
def remote():
    with packcall.Board().open() as session:
        yield session


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("m.tflite").write_bytes(tiny.affine())
    Path("other.tflite").write_bytes(tiny.identity())
    np.save("x.npy", X)


def command_json(*line):
    return json.JSONDecoder().raw_decode(CliRunner().invoke(main, [*line, "--json"]).output)[0]


def test_importing_packcall_loads_no_verb():
    script = "import sys, packcall; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"packcall.rpc", "packcall.results", "msgspec", "click", "PIL"} & set(loaded)


def test_every_public_name_is_there_and_inspect_hides_nothing():
    assert all(hasattr(packcall, name) for name in packcall.__all__)
    assert "inspect" in set(dir(packcall)) - set(packcall.__all__)


@pytest.mark.parametrize(
    ("command", "verbs"),
    [
        ("bench", [packcall.bench]),
        ("run", [packcall.run]),
        ("eval", [packcall.evaluate]),
        ("doctor", [packcall.doctor]),
        ("sweep", [packcall.sweep]),
        ("quantize", [packcall.quantize]),
        ("deploy", [packcall.deploy]),
        ("compare", [packcall.compare_outputs, packcall.compare_timings]),
    ],
)
def test_each_flag_is_a_keyword(command, verbs):
    def takes(verb, keyword):
        parameters = inspect.signature(verb).parameters.values()
        needed = [
            x for x in parameters if x.kind == x.POSITIONAL_OR_KEYWORD and x.default is x.empty
        ]
        try:
            verb(*["missing"] * len(needed), **{keyword: None, "nonsense": 1})
        except TypeError as error:
            return "nonsense" in str(error)

    for option in main.get_command(None, command).params:
        if isinstance(option, click.Option) and option.name not in ONLY_FLAGS:
            assert option.name.rstrip("_") == option.opts[0][2:].replace("-", "_")
            assert any(takes(verb, option.name) for verb in verbs), option.name


def test_a_mistyped_keyword_is_named():
    with pytest.raises(TypeError, match=r"'thread'\. Did you mean 'threads'"):
        packcall.bench("m.tflite", thread=2)


@pytest.mark.parametrize("name", ["xnnpack", "bgr"])
def test_a_switch_takes_neither_a_list_nor_text(name):
    with pytest.raises(TypeError, match=rf"{name} must be true or false, not \[True, False\]"):
        packcall.sweep(["m.tflite"], **{name: [True, False]})
    with pytest.raises(TypeError, match=f"{name} must be true or false, not 'false'"):
        packcall.run("m.tflite", "x.npy", **{name: "false"})


def test_to_dict_is_the_commands_json():
    for result, line in [
        (packcall.inspect("m.tflite"), "inspect m.tflite"),
        (packcall.run("m.tflite", "x.npy"), "run m.tflite x.npy"),
        (packcall.compare_outputs("m.tflite", "other.tflite"), "compare m.tflite other.tflite"),
    ]:
        assert result.to_dict() == command_json(*line.split())


def test_a_stored_result_is_the_same_in_python_and_on_the_command_line(remote):
    rows = packcall.sweep(["m.tflite"], on=remote, threads=[1, 2], runs=2, results="r.jsonl")
    assert [row.threads for row in rows] == [1, 2]
    assert (rows.ran, rows.resumed, rows.failed) == (2, 0, 0)
    loaded = packcall.load_results("r.jsonl")
    assert list(loaded) == list(rows) == list(pickle.loads(pickle.dumps(rows)))
    assert loaded.to_dict() == command_json("sweep", "--results=r.jsonl")
    compared = packcall.compare_timings(rows, "r.jsonl", fail_slower=0.05)
    assert compared.to_dict() == command_json("compare", "r.jsonl", "r.jsonl", "--fail-slower=5%")


def test_one_session_serves_many_calls_in_silence(remote, capfd):
    stages = []
    timed = packcall.bench(
        "m.tflite", on=remote, runs=3, progress=lambda *step: stages.append(step)
    )
    assert (len(timed.samples_ms), stages[-1]) == (3, ("Timing", 3, 3))
    assert packcall.run("m.tflite", X, on=remote).outputs[0].values == [1, 3, 5, 7]
    assert packcall.compare_outputs("m.tflite", "m.tflite", on=remote)
    assert packcall.doctor(on=remote).board == remote.name
    assert remote.cpu(0).exist
    assert capfd.readouterr() == ("", "")


def test_arrays_and_images_are_inputs(remote):
    a, b = np.ones((2, 3), "float32"), np.full((2, 3), 3, "float32")
    for inputs in (a, b), ([a, b],), ({"b": b, 0: a},):
        found = packcall.run(tiny.sum_and_difference(), *inputs, on=remote)
        np.testing.assert_array_equal(found.arrays["difference"], a - b)
    green = Image.new("RGB", (30, 20), (0, 192, 64))
    found = packcall.run(tiny.mean_colour(), green, labels=["r", "g", "b"], on=remote)
    assert repr(found) == "<Run the model: g 0.75>"
    models = tiny.mean_colour(8, 8), tiny.mean_colour(4, 4)
    assert packcall.compare_outputs(*models, [green, green.rotate(90)], on=remote).inputs == 2
    both = [tiny.sum_and_difference()] * 2
    assert packcall.compare_outputs(*both, [(a, b), {"a": b, "b": a}], on=remote).inputs == 2


def test_an_array_is_never_cast_and_pixels_are_pointed_to_an_image():
    with pytest.raises(ValueError, match="holds float64"):
        packcall.run("m.tflite", X.astype(float))
    with pytest.raises(ValueError, match="give them as an image"):
        packcall.run(tiny.identity((1, 2, 2, 3), "int8"), np.zeros((2, 2, 3), "uint8"))


@pytest.mark.slow
def test_a_failed_assertion_says_why():
    Path("test_models.py").write_text(
        "import packcall\n"
        "def test(): assert packcall.compare_outputs('m.tflite', 'other.tflite', 'x.npy')\n"
    )
    command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "test_models.py"]
    done = subprocess.run(
        command, capture_output=True, text=True, env={"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    )
    assert "Output 'y' differs by up to 4, and the default --tolerance allows 0.07" in done.stdout


def test_results_show_as_text_and_as_html_in_which_names_stay_text(remote):
    Path(name := "<img src=x>.tflite").write_bytes(tiny.affine())
    timed = packcall.bench(name, on=remote, runs=3)
    for result in (
        timed,
        packcall.inspect(name),
        packcall.compare_outputs(name, name, on=remote),
        packcall.compare_timings(timed, timed),
        packcall.load_results([timed]),
    ):
        assert isinstance(result, results.Result)
        assert len(repr(result).splitlines()) == 1
        assert name in str(result)
        assert "<table>" in result._repr_html_()
        assert "&lt;img src=x&gt;.tflite" in result._repr_html_()
    assert "Warning: Too few samples" in str(timed)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda on: packcall.bench("m.tflite", on=on, signature="no"), "no signature 'no'"),
        (lambda on: packcall.bench("m.tflite", on=on, shape={"z": (1,)}), "no input 'z'"),
        (lambda on: packcall.bench("m.tflite", on=on, runs=0), "runs must be"),
        (lambda on: packcall.run("m.tflite", X.T, on=on), "does not fit"),
        (lambda on: packcall.run(tiny.affine((-1, 4)), X.T, on=on), "does not fit"),
        (lambda on: packcall.run("m.tflite", X, on=on, labels="x.npy"), "not UTF-8"),
        (lambda on: packcall.compare_outputs("m.tflite", "m.tflite", X.T, on=on), "does not fit"),
        (lambda on: packcall.compare_outputs("m.tflite", "m.tflite", min_top1=98), "percent sign"),
    ],
)
def test_arguments_are_checked_before_a_board_is_waited_for(call, message):
    with rpc.Tracker(port=0) as tracker, pytest.raises(ValueError, match=message):
        call(packcall.Board("coral", tracker=("127.0.0.1", tracker.port), wait_for_key=True))


def test_a_board_is_a_value():
    board = packcall.Board("coral", tracker="lab:9190", priority=2)
    assert repr(board) == "Board('coral', tracker='lab:9190', priority=2)"
    assert {board} == {pickle.loads(pickle.dumps(board))}
    with pytest.raises(ValueError, match="--priority applies only to a key"):
        packcall.Board("pi:9090", priority=2)
    with pytest.raises(TypeError, match=r"tracker is .*, not 9190"):
        packcall.Board("coral", tracker=9190)


@pytest.mark.slow
def test_a_report_takes_any_rows(remote):
    pytest.importorskip("matplotlib", reason="needs the report extra")
    rows = [packcall.bench(name, on=remote, runs=2) for name in ("m.tflite", "other.tflite")]
    packcall.write_report(rows, "out.html")
    assert "Sweep of 2 cells" in Path("out.html").read_text("utf-8")
    with pytest.raises(ValueError, match="not marked as a report"):
        packcall.write_report(rows, "m.tflite")


@pytest.mark.slow
def test_the_example_chooses_a_model(real_models):
    models = (real_models / f"mobilenet_v1_0.25_224_{each}.tflite" for each in ("float", "quant"))
    example = Path(__file__).parents[2] / "examples" / "choose.py"
    command = [sys.executable, example, *models, real_models / "burger.jpg"]
    printed = subprocess.check_output(command, text=True)
    assert "cheeseburger" in printed
    assert printed.splitlines()[-1].startswith("Use mobilenet_v1_0.25_224_")
