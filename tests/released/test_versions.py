"""Whichever way a real earlier release is reached, the error has both versions and the remedy."""

import re
import shlex
import sys

import pytest

import packcall
from packcall import rpc
from support.boards import Board, eventually
from support.lab import Lab
from support.released import RELEASES, Version, installed_release
from support.sshd import Sshd, write_program

pytestmark = [pytest.mark.slow, pytest.mark.one_binding]

THEIRS = re.escape("packcall 0.1.0 (protocol 1)")
OURS = rf"packcall {re.escape(packcall.__version__)} \(protocol \d+\)"
DEPLOY = re.escape("`packcall deploy USER@127.0.0.1`")


@pytest.fixture(scope="module", params=RELEASES)
def release(request):
    return Version(installed_release(request.param) / "bin" / "python")


def test_a_server(release, tmp_path):
    with Board(tmp_path, python=release.python) as board:
        message = f"127.0.0.1:{board.port} runs {THEIRS}, and this client {OURS}. Run {DEPLOY}"
        with pytest.raises(rpc.ProtocolError, match=message):
            packcall.bench("affine.tflite", on=f"127.0.0.1:{board.port}")


def test_a_login(release, tmp_path, monkeypatch):
    with Sshd(tmp_path) as sshd:
        monkeypatch.setenv("PATH", sshd.environment["PATH"])
        deployed = sshd.home / ".local/share/packcall/current/bin/packcall"
        write_program(deployed, f'exec {shlex.quote(release.python)} -m packcall "$@"')
        message = f"runs {THEIRS}, and this client {OURS}. Run `packcall deploy {sshd.destination}`"
        with pytest.raises(rpc.ProtocolError, match=message):
            packcall.bench("affine.tflite", on=f"ssh://{sshd.destination}")


def test_a_tracker(release, tmp_path):
    with Lab(tmp_path, python=release.python) as lab:
        message = f"runs {THEIRS}, and this client {OURS}. Run {DEPLOY}. Then start the tracker"
        with pytest.raises(rpc.ProtocolError, match=message):
            packcall.bench("affine.tflite", on="coral", tracker=lab.address)
        with pytest.raises(rpc.ProtocolError, match=f"{THEIRS}, and this server {OURS}.*{DEPLOY}"):
            rpc.Server(port=0, tracker_addr=lab.address, key="coral")


def test_a_board_whose_tracker_was_upgraded(release, tmp_path):
    with Lab(tmp_path, "--grace=0", python=release.python) as lab:
        lab.add_board("pi4", wait=False, python=release.python)
        lab.python = sys.executable
        lab.restart()
        eventually(lambda: lab.summary().mismatches)
        message = f"refused {THEIRS} on 127.0.0.1, since this lab runs {OURS}.*run {DEPLOY}"
        for waiting in {}, {"wait_for_key": True, "max_wait": 0}:
            with pytest.raises(rpc.NoBoardError, match=message):
                packcall.bench("affine.tflite", on="coral", tracker=lab.address, **waiting)


def test_a_client_is_told_too(release):
    with rpc.Server(port=0, cache_size=0) as server:
        refused = release.cli("bench", "affine.tflite", f"--on=127.0.0.1:{server.port}", status=1)
    assert re.search(r"speaks protocol \d+ and this client speaks protocol 1", refused.stderr)
