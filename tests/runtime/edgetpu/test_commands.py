"""The TPU through the commands, a lab and the runner."""

import json

import msgspec
import numpy as np
import pytest
from click.testing import CliRunner

from packcall import DeviceUnavailableError, rpc
from packcall.cli import main
from packcall.runtime import tflite
from support.edgetpu import StandIn, plain_model

pytestmark = pytest.mark.one_binding


@pytest.fixture
def cli(trusted, model_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m.tflite").write_bytes(plain_model())

    def run(line, status=0):
        result = CliRunner().invoke(main, line.split())
        assert result.exit_code == status, result.output
        return result.output

    return run


def test_bench_says_what_ran_on_the_tpu(cli, trusted):
    output = cli(
        "bench m_edgetpu.tflite --target edge_tpu:usb:0 --delegate-option Performance=Max --json"
    )
    placement = json.JSONDecoder().raw_decode(output)[0]["placement"]
    assert msgspec.convert(placement, tflite.Placement).target == "edge_tpu:usb:0"
    assert placement.pop("open_ms") > 0
    assert placement == {
        "device_name": None,
        "precision": None,
        "software": False,
        "target": "edge_tpu:usb:0",
        "device_path": f"{trusted.folder}/2-1",
        "library": str(trusted.path),
        "library_version": "BuildLabel(stand-in), RuntimeVersion(14)",
        "options": {"Performance": "Max"},
        "delegated_operators": {"edgetpu-custom-op": 1},
        "cpu_operators": {"CAST": 1},
    }


@pytest.mark.slow
def test_run_takes_a_delegate_by_a_relative_path(cli, tmp_path):
    np.save("x.npy", np.float32([[1, -2, 3, -4]]))
    with StandIn(tmp_path / "other", "-DOTHER", name="x.so") as other:
        output = cli("run m.tflite x.npy --delegate other/x.so --delegate-option a=b=c")
        assert "1 ABS on the CPU" in " ".join(output.split())
        assert "open plugin a=b=c" in other.events(here=False)


@pytest.mark.parametrize(
    ("arguments", "status", "text"),
    [
        (
            "m.tflite --target edge_tpu",
            1,
            "Use m_edgetpu.tflite, which `edgetpu_compiler m.tflite`",
        ),
        ("m_edgetpu.tflite", 1, "compiled from, m.tflite, or the target edge_tpu"),
        ("m.tflite --target tpu", 2, "must be 'cpu', 'edge_tpu' or"),
        ("m.tflite --delegate-option a=b", 2, "need a delegate"),
        ("m.tflite --delegate x --delegate-option a", 2, "is not KEY=VALUE"),
        ("m.tflite --delegate x --delegate-option a=1 --delegate-option a=2", 2, "given twice"),
        ("m_edgetpu.tflite --target edge_tpu --engine native", 2, "needs the interpreter"),
        ("m_edgetpu.tflite --target edge_tpu --profile", 2, "cannot see inside"),
    ],
)
def test_refusals(cli, arguments, status, text):
    assert text in cli(f"bench {arguments}", status)


@pytest.mark.slow
def test_the_tpus_of_one_host_are_several_boards(trusted, spawn, model_file):
    trusted.plug("2-1", "2-2")
    with rpc.Tracker(port=0) as tracker:
        command = f"-m packcall server --port 0 --key coral --tracker 127.0.0.1:{tracker.port}"
        *servers, vague = (spawn(*command.split(), "--tpu", t) for t in ("usb:0", "usb:1", "usb"))
        assert "must name one Edge TPU" in vague.communicate(timeout=30)[1]
        for server in servers:
            assert server.stdout.readline(), server.stderr.read()
        lab = rpc.connect_tracker("127.0.0.1", tracker.port)
        with lab.request("coral", wait_for_key=True) as one, lab.request("coral") as two:
            assert sorted(b.facts.tpus for b in lab.summary().boards) == [["usb:0"], ["usb:1"]]
            one, two = sorted([one, two], key=lambda board: board.board_name)
            assert two.board_name.endswith("-usb1")
            models = [tflite.create(model_file, board.cpu(0), "edge_tpu") for board in (two, one)]
            assert [m.placement.target for m in models] == ["edge_tpu:usb:1", "edge_tpu:usb:0"]
            with pytest.raises(DeviceUnavailableError, match="serves only usb:1"):
                tflite.create(model_file, two.cpu(0), "edge_tpu:usb:0")

        job = rpc.ModelJob(model_file, target="edge_tpu", delegate_options={"Performance": "Low"})
        with rpc.Runner("coral", lab) as runner:
            result = runner.submit(job).result(30)
        placement = result.document["placement"]
        assert placement["options"] == {"Performance": "Low"}
        assert placement["target"][-1] == result.board[-1]


def test_a_job_checks_its_target_at_once():
    with pytest.raises(ValueError, match="Performance must be"):
        rpc.ModelJob("m.tflite", target="edge_tpu", delegate_options={"Performance": 1})
