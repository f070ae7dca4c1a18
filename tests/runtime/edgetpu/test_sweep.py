"""`packcall sweep` over the CPU and the TPU."""

import csv

import pytest
from click.testing import CliRunner

from packcall.cli import main
from support.edgetpu import plain_model

pytestmark = pytest.mark.one_binding


@pytest.fixture
def sweep(trusted, tmp_path):
    """Return each cell's model, target and status."""

    def run(*arguments):
        table = tmp_path / "t.csv"
        line = ["sweep", *arguments, "--runs=1", "--csv", table]
        result = CliRunner().invoke(main, list(map(str, line)))
        assert table.exists(), result.output
        with table.open(encoding="utf-8-sig", newline="") as file:
            return [(row["model"], row["target"], row["status"]) for row in csv.DictReader(file)]

    return run


@pytest.mark.slow
def test_each_model_runs_where_it_suits(sweep, trusted, model_file, tmp_path):
    (plain := tmp_path / "m.tflite").write_bytes(plain_model())
    (bad := tmp_path / "bad.tflite").write_text("no model")
    for_tpu = f"--delegate={trusted.path}", "--delegate-option=Performance=High"
    assert sweep(plain, model_file, bad, "--target=cpu,edge_tpu", *for_tpu) == [
        ("m.tflite", "cpu", "ok"),
        ("m_edgetpu.tflite", "edge_tpu", "ok"),
        ("bad.tflite", "cpu", "failed"),
    ]


def test_a_target_that_no_model_suits_is_not_dropped(sweep, model_file):
    cells = sweep(model_file, "--target=cpu,edge_tpu")
    assert [cell[1:] for cell in cells] == [("cpu", "failed"), ("edge_tpu", "ok")]


def test_a_tpu_is_not_shown_as_the_cpu(sweep, trusted, model_file):
    cells = sweep(model_file, f"--delegate={trusted.path}")
    assert cells == [("m_edgetpu.tflite", "edge_tpu:usb:0", "ok")]
