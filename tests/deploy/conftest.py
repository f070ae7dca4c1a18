"""A board behind a real sshd, with a stand-in systemd whose /etc is in the test's own folder."""

import json
import os
import shlex
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from packcall import rpc
from packcall.cli import main
from support.sshd import Sshd, write_program
from support.wheels import write_packcall, write_wheel

SYSTEMCTL = Path(__file__).with_name("systemctl.sh")


class Board:
    def __init__(self, sshd, folder, capsys):
        self.sshd, self._capsys = sshd, capsys
        self.root = sshd.home / ".local/share/packcall"
        self.systemd = folder / "system"
        self.unit = self.systemd / "etc/systemd/system/packcall.service"
        self.unit.parent.mkdir(parents=True)
        self.link = self.unit.parent / "multi-user.target.wants/packcall.service"
        (self.systemd / "run/systemd/system").mkdir(parents=True)
        self.wheels = folder / "wheels"
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.service = "--service", "--host=127.0.0.1", f"--port={self.port}"

        self.program("systemctl", f'exec sh {shlex.join(map(str, [SYSTEMCTL, self.systemd]))} "$@"')
        self.program("journalctl", f"cat {shlex.quote(str(self.systemd / 'log'))}")
        self.program("dpkg-query", "exit 1")
        self.program("id", "echo 1000")
        self.program("sudo", 'shift; exec "$@"')
        self.program("sync", ":")  # The real one would wait for other tests' files.
        for name in "python3", *(f"python3.{minor}" for minor in range(9, 15)):
            self.program(name, "exit 127")
        system = "/usr/bin/python3" if os.path.exists("/usr/bin/python3") else sys.executable
        self.program("python3", f'exec {shlex.quote(system)} "$@"')

    def program(self, name, script):
        write_program(self.sshd.bin / name, script)

    def arguments(self, *options):
        source = [f"--from={self.wheels}"] if self.wheels else []
        return ["deploy", self.sshd.destination, *source, *map(str, options)]

    def deploy(self, *options, status=0):
        with pytest.raises(SystemExit) as stopped:
            main(self.arguments(*options), prog_name="packcall")
        printed = self._capsys.readouterr()
        assert stopped.value.code == status, printed.err
        return printed

    def json(self, *options, status=0):
        return json.loads(self.deploy(*options, "--json", status=status).out)

    def version(self):
        command = [self.root / "current/bin/packcall", "--version"]
        return subprocess.check_output(command, text=True).split()[-1]

    def releases(self):
        return sorted(release.name.split("-")[0] for release in self.root.glob("releases/*"))

    def serving(self):
        """What the made-up server says of itself."""
        with socket.create_connection(("127.0.0.1", self.port)) as sock, sock.makefile() as reply:
            return json.load(reply)

    def stop_service(self):
        subprocess.run(["sh", SYSTEMCTL, self.systemd, "stop"], check=True)


@pytest.fixture
def real_board(tmp_path, monkeypatch, capsys):
    for name in "PACKCALL_CREDENTIALS", "PACKCALL_TRACKER", "TVM_TRACKER_HOST", "TVM_TRACKER_PORT":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.delenv("PACKCALL_SUDO_PASSWORD", raising=False)
    with Sshd(tmp_path) as sshd:
        monkeypatch.setenv("PATH", sshd.environment["PATH"])
        board = Board(sshd, tmp_path, capsys)
        yield board
        board.stop_service()


@pytest.fixture
def board(real_board, monkeypatch):
    """Its wheels are tiny and made up, and pip, which takes a second to start, is left out."""
    write_packcall(real_board.wheels, "1")
    engine = write_wheel(real_board.wheels, "ai_edge_litert", {"ai_edge_litert/interpreter.py": ""})
    monkeypatch.setattr("packcall._deploy._wheels.download", lambda *_: [engine])
    monkeypatch.setattr("packcall._deploy._choice.runtimes_here", dict)
    return real_board


@pytest.fixture
def credentials(tmp_path):
    rpc.keygen(tmp_path / "lab.pem")
    return tmp_path / "lab.pem"
