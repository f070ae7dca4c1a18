from pathlib import Path

from modelgen import tiny
from modelgen._builder import Builder


def words(printed):
    return " ".join(printed.out.split())


def test_every_real_model_can_be_inspected(cli, real_models):
    models = list(real_models.glob("*.tflite"))
    assert models
    for path in models:
        result = cli.json("inspect", path)
        assert result["edge_tpu"] == path.stem.endswith("edgetpu")
        assert result["model"]["sha256"] in cli("inspect", path).out


def test_a_classifier_with_metadata(cli, real_models):
    path = real_models / "mobilenet_v2_1.0_224_quant.tflite"
    result = cli.json("inspect", path)
    assert result["inputs"][0]["normalization"] == {"mean": [127.5], "std": [127.5]}
    assert (result["about"]["name"], result["labels"][0]["count"]) == ("ImageClassifier", 1001)
    shown = words(cli("inspect", path))
    assert "input: uint8 [1, 224, 224, 3] scale 0.0078125, zero point 128" in shown
    assert "66 operators 36 CONV_2D 17 DEPTHWISE_CONV_2D" in shown


def test_each_signature_is_listed_with_its_dynamic_sizes(cli):
    Path("m.tflite").write_bytes(tiny.calculator((1, -1)))
    assert list(cli.json("inspect", "m.tflite")["signatures"]) == ["add", "negate"]
    shown = words(cli("inspect", "m.tflite"))
    assert "input 0 x: float32 [1, -1] tensor negate_x:0" in shown.partition("Signature negate")[2]
    assert "--shape" in shown


def test_what_the_edge_tpu_leaves_to_the_cpu(cli):
    model = Builder()
    graph = model.graph()
    between = graph.tensor((1, 4))
    graph.custom_op("edgetpu-custom-op", [graph.input("x", (1, 4))], [between])
    graph.op("ABS", [between], [graph.output("y", (1, 4))])
    Path("m.tflite").write_bytes(model.build())
    assert cli.json("inspect", "m.tflite")["cpu_operators"] == {"ABS": 1}
    assert "compiled for it; left on the CPU: 1 ABS" in words(cli("inspect", "m.tflite"))


def test_a_model_that_cannot_run_is_shown_and_its_text_stays_text(cli):
    model = Builder("\x1b]0;title\x07")
    graph = model.graph()
    graph.custom_op("[red]op", [graph.input("a\nb", (1,), "string")], [graph.output("y", ())])
    Path("m.tflite").write_bytes(model.build())
    shown = words(cli("inspect", "m.tflite"))
    for expected in r"\x1b]0;title\x07", r"a\nb: string [1]", "custom ops [red]op":
        assert expected in shown


def test_long_text_wraps_only_on_a_terminal(cli, monkeypatch):
    model = Builder("word " * 30)
    graph = model.graph()
    graph.also_output(graph.input("x", (1,)))
    Path("m.tflite").write_bytes(model.build())
    monkeypatch.setenv("COLUMNS", "80")
    assert "word " * 29 in cli("inspect", "m.tflite").out
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    lines = cli("inspect", "m.tflite").out.splitlines()
    assert [line.count("word") for line in lines if "word" in line] == [13, 13, 4]


def test_a_model_that_is_cut_short_within_its_labels_says_so(cli, real_models):
    whole = (real_models / "mobilenet_v2_1.0_224_quant.tflite").read_bytes()
    Path("m.tflite").write_bytes(whole[:-3000])
    assert "may be cut short" in cli("inspect", "m.tflite").err
    assert "may be cut short" in cli("run", "m.tflite", real_models / "cat.bmp").err
