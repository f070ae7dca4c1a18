"""What the release pickled can be loaded and used, though it names modules that have moved."""

import re
import shlex
from pathlib import Path

import pytest

from support.dask import cluster
from support.lab import Lab
from support.released import write_files
from support.sshd import Sshd, write_program

pytestmark = [pytest.mark.slow, pytest.mark.one_binding, pytest.mark.timeout(300)]

PROGRAM = Path(__file__).with_name("programs") / "pickles.py"
KINDS = re.findall(r"^def check_(\w+)", PROGRAM.read_text(), re.M)


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("lab")) as running:
        running.add_board("a")
        yield running


@pytest.fixture(scope="module")
def pickles(old, lab, tmp_path_factory):
    """A folder with a pickle of each kind, and the files that they name."""
    folder = write_files(tmp_path_factory.mktemp("pickles"))
    old.program("pickles.py", "write", lab.port, cwd=folder)
    assert sorted(path.stem for path in folder.glob("*.pickle")) == sorted(KINDS)
    return folder


@pytest.mark.parametrize("kind", KINDS)
def test_a_pickle_is_usable(new, pickles, kind):
    assert new.program("pickles.py", "read", kind, cwd=pickles) == "usable\n"


def test_a_dask_cluster_of_today_runs_a_sweep_of_the_release(old, new, lab, tmp_path, monkeypatch):
    """Each kind of place goes to the workers as a pickle of its own, and so do errors come back."""
    pytest.importorskip("distributed", reason="needs the dask extra")
    with Sshd(tmp_path) as sshd:
        monkeypatch.setenv("PATH", sshd.environment["PATH"])
        write_program(sshd.bin / "packcall", f'exec {shlex.quote(new.python)} -m packcall "$@"')
        with cluster(tmp_path) as scheduler:
            for place in (
                [],
                [f"--on=127.0.0.1:{lab.boards['a'].port}"],
                ["--on=coral", f"--tracker={lab.address}"],
                [f"--on=ssh://{sshd.destination}"],
            ):
                sweep = "sweep", "affine.tflite", "bad.tflite", "--input=x.npy", "--runs=2"
                good, bad = old.json(*sweep, f"--scheduler={scheduler}", *place, status=1)[
                    "results"
                ]
                assert len(good.get("samples_ms", ())) == 2, good
                assert bad["error"]["type"] == "ModelError", bad
