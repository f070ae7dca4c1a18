"""`packcall compare` between the CPU and the TPU."""

import json

import numpy as np
import pytest
from click.testing import CliRunner

from modelgen._builder import Builder
from packcall.cli import main

pytestmark = pytest.mark.one_binding


@pytest.mark.slow
def test_a_compiled_model_against_its_original_and_itself(trusted, model_file, tmp_path):
    model = Builder()
    graph = model.graph()
    real = graph.tensor((1, 4))
    graph.op("CAST", [graph.input("x", (1, 4), "uint8")], [real])
    graph.op(
        "ADD", [real, graph.constant(np.float32(1))], [graph.output("y", (1, 4))], "AddOptions"
    )
    (plain := tmp_path / "m.tflite").write_bytes(model.build())
    np.save(x := tmp_path / "x.npy", np.uint8([[0, 1, 2, 200]]))

    def compare(a, *options, status=0):
        line = ["compare", a, model_file, x, "--tolerance=0", "--json", *options]
        result = CliRunner().invoke(main, list(map(str, line)))
        assert result.exit_code == status, result.output
        return result.output

    assert "give --target-b edge_tpu" in compare(plain, status=2)
    for a, option, target in [
        (plain, "--target-b=edge_tpu", "cpu"),
        (model_file, "--target=edge_tpu:usb:0", "edge_tpu:usb:0"),
    ]:
        found = json.JSONDecoder().raw_decode(compare(a, option))[0]
        assert (found["a"]["target"], found["b"]["target"]) == (target, "edge_tpu:usb:0")
