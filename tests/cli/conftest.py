import json
import subprocess
import sys

import pytest

from packcall.cli import main

COMMAND = [sys.executable, "-m", "packcall"]


class Cli:
    """Runs `packcall`, in this process where that shows the same thing and is quicker."""

    def __init__(self, capsys):
        self._capsys = capsys

    def __call__(self, *args, status=0):
        with pytest.raises(SystemExit) as stopped:
            main([str(arg) for arg in args], prog_name="packcall")
        printed = self._capsys.readouterr()
        assert stopped.value.code == status, printed.err
        return printed

    def json(self, *args):
        return json.loads(self(*args, "--json").out, parse_constant=pytest.fail)

    def error(self, *args):
        """The message of a failure, which must be short and alone."""
        out, err = self(*args, status=1)
        assert out == ""
        assert 1 <= len(err.splitlines()) <= 2, err
        return err


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Cli(capsys)


@pytest.fixture
def spawn(tmp_path):
    """Start `packcall` as a real process, which does not outlive the test."""
    processes = []

    def start(*args, **options):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
        processes.append(subprocess.Popen([*COMMAND, *args], cwd=tmp_path, text=True, **options))
        return processes[-1]

    yield start
    for process in processes:
        with process:
            process.kill()


@pytest.fixture(scope="session")
def on():
    """The --on option for a `packcall server` that all the tests share."""
    command = [*COMMAND, "server", "--port", "0", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            where = json.loads(server.stdout.readline())
            yield f"--on={where['host']}:{where['port']}"
        finally:
            server.terminate()
