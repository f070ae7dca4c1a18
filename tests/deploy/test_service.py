"""The service, under a stand-in systemctl, and its unit, under the real systemd-analyze."""

import fcntl
import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import packcall
from packcall import rpc
from packcall._deploy._agent._systemd import _LOOK_UP, render
from packcall._deploy._connection import Connection
from support.released import RELEASES, Version, installed_release
from support.wheels import write_packcall, write_wheel

pytestmark = pytest.mark.one_binding

AWKWARD = "a b'c\"d\\n $HOME ${HOME} $(id) %h %% ; é\nExecStartPre=/bin/false\\"


@pytest.mark.slow
def test_a_service_starts_is_left_alone_and_follows_an_upgrade(board, credentials):
    home = board.sshd.home / 'it\'s "100%h" $HOME'
    home.mkdir()
    board.program("sh", f'HOME={shlex.quote(str(home))} exec /bin/sh "$@"')
    board.root = home / ".local/share/packcall"
    texts = "--tracker=127.0.0.1:1", "--tpu=usb:1", "--key=%i$USER'\"`id`", f"--name={AWKWARD}"
    options = *board.service, *texts, f"--credentials={credentials}"

    assert board.json(*options)["service"]["action"] == "start"
    first = board.serving()
    (copy,) = board.root.glob("credentials/*")
    assert {*texts, f"--credentials={copy}"} < set(first["argv"])
    assert copy.read_bytes() == credentials.read_bytes()
    assert copy.stat().st_mode & 0o777 == 0o600
    assert board.link.exists()

    assert board.json(*options)["service"]["action"] == "keep"
    assert board.serving() == first

    write_packcall(board.wheels, "2")
    board.deploy()
    assert (board.serving()["version"], board.serving()["argv"]) == ("2", first["argv"])
    assert (board.version(), copy.exists()) == ("2", True)


@pytest.mark.very_slow
@pytest.mark.parametrize("commit", RELEASES)
def test_a_board_that_a_release_set_up_is_upgraded_with_its_settings(board, credentials, commit):
    old = Version(installed_release(commit) / "bin/python")
    lab = "--tracker=127.0.0.1:1", "--key=coral", f"--credentials={credentials}"
    write_wheel(board.wheels, "extra")
    old.cli(*board.arguments(*board.service, *lab, "--with=extra"))
    before = board.serving()
    assert (before["version"], "NoNewPrivileges" in board.unit.read_text()) == ("1", False)

    write_packcall(board.wheels, "2", before_serving="sys.exit(1)")
    assert "The old service is running again" in board.deploy(status=1).err
    write_packcall(board.wheels, "2")
    done = board.json()
    assert (done["action"], done["service"]["action"]) == ("install", "start")
    assert done["requirements"] == ([] if commit == "af8367e" else ["extra"])  # It kept none.
    assert (board.serving()["version"], board.serving()["argv"]) == ("2", before["argv"])
    assert "\nNoNewPrivileges=yes\n" in board.unit.read_text()
    (copy,) = board.root.glob("credentials/*")
    assert (copy.read_bytes(), board.releases()) == (credentials.read_bytes(), ["1", "2"])


@pytest.mark.slow
def test_a_service_that_does_not_come_up_is_rolled_back(board, credentials, monkeypatch):
    board.deploy(*board.service)
    unit, commands, popen = board.unit.read_text(), [], subprocess.Popen
    write_packcall(board.wheels, "2", before_serving="sys.exit('no good')")
    monkeypatch.setattr(subprocess, "Popen", lambda c, **o: commands.append(c) or popen(c, **o))
    error = board.deploy(*board.service, f"--credentials={credentials}", status=1).err
    assert re.search("no good\nThe old service is running again", error)
    assert (board.serving()["version"], board.version(), board.releases()) == ("1", "1", ["1"])
    assert board.unit.read_text() == unit
    assert not list(board.root.glob("credentials/*"))
    assert credentials.read_text().splitlines()[1] not in str(commands) + error


def test_another_program_on_the_port_is_not_taken_for_the_service(board):
    with socket.create_server(("127.0.0.1", board.port)):
        error = board.deploy(*board.service, status=1).err
    assert "Address already in use" in error
    assert not board.unit.exists()
    assert not os.path.lexists(board.root / "current")


@pytest.mark.very_slow
def test_the_board_rolls_back_by_itself_when_the_laptop_has_gone(board, monkeypatch, tmp_path):
    board.deploy(*board.service)
    os.mkfifo(gate := tmp_path / "gate")
    write_packcall(board.wheels, "2", before_serving=f"open({str(gate)!r}).read(); sys.exit(1)")
    ask = Connection.lines

    def interrupted(*args):
        for news in ask(*args):
            if "Starting the service" in news:
                raise KeyboardInterrupt
            yield news

    monkeypatch.setattr(Connection, "lines", interrupted)
    board.deploy(status=130)
    gate.write_text("")
    with open(board.root / "lock") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
    assert (board.serving()["version"], board.version(), board.releases()) == ("1", "1", ["1"])


@pytest.mark.very_slow
def test_a_change_that_was_cut_short_can_still_be_rolled_back(board):
    board.deploy(*board.service)
    write_packcall(board.wheels, "2", before_serving="sys.exit(1)")
    board.program("sudo", 'shift; "$@"; [ "$2" != restart ] || kill -KILL $PPID')
    board.deploy(status=1)
    assert (board.version(), "releases/2-" in board.unit.read_text()) == ("1", True)

    board.program("sudo", 'shift; exec "$@"')
    assert "The old service is running again" in board.deploy(status=1).err
    assert (board.serving()["version"], board.releases()) == ("1", ["1"])


@pytest.mark.very_slow
def test_without_sudo_the_commands_that_it_prints_finish_the_job(board):
    board.program("sudo", "echo 'sudo: a password is required' >&2; exit 1")
    error = board.deploy(*board.service, status=1).err
    assert "needs root" in error
    assert (board.version(), board.unit.exists()) == ("1", False)
    path = {"PATH": f"{board.sshd.bin}:/usr/bin:/bin"}
    subprocess.run(error.splitlines()[-1], shell=True, check=True, env=path)

    for version in "23":
        write_packcall(board.wheels, version)
        board.deploy(status=1)
    assert (board.serving()["version"], board.releases()) == ("1", ["1", "2", "3"])


@pytest.mark.very_slow
def test_an_upgrade_leaves_a_disabled_service_off(board):
    board.deploy(*board.service)
    subprocess.run([board.sshd.bin / "systemctl", "disable", "--now"], check=True)
    assert board.json()["service"] is None
    assert not (board.systemd / "pid").exists()

    unit = board.unit.read_text()
    write_packcall(board.wheels, "2", before_serving="sys.exit(1)")
    assert "still disabled" in board.deploy(*board.service, status=1).err
    assert board.unit.read_text() == unit
    assert not board.link.exists()
    assert not (board.systemd / "pid").exists()


@pytest.mark.slow
def test_a_sudo_password_is_asked_for_once_and_dbus_is_not_needed(board, monkeypatch):
    (board.systemd / "no-dbus").touch()
    sudo = """[ "$1" = -kS ] && read -r word && [ "$word" = "it's me" ] || exit 1
    shift 2; SUDO_USER=pi exec "$@" """
    board.program("sudo", sudo)
    monkeypatch.setenv("PACKCALL_SUDO_PASSWORD", "wrong")
    assert "sudo refused" in board.deploy(*board.service, status=1).err
    assert (board.releases(), board.unit.exists()) == ([], False)

    answers = ["it's me"]
    options = {"service": True, "host": "127.0.0.1", "port": board.port, "from_": board.wheels}
    assert packcall.deploy(board.sshd.destination, sudo_password=answers.pop, **options).ok
    assert (answers, board.serving()["version"]) == ([], "1")
    assert "it's me" not in board.unit.read_text()


@pytest.mark.slow
def test_a_board_that_does_not_register_is_reported_and_keeps_serving(board):
    done = board.json(*board.service, "--tracker=127.0.0.1:2", "--key=k", status=1)
    assert done["service"]["registered"] is False
    assert "not registered with 127.0.0.1:2: cannot reach" in done["left_to_do"][0]
    assert board.serving()["version"] == "1"


@pytest.mark.slow
def test_a_board_with_a_longer_name_is_not_taken_for_this_one(tmp_path):
    with rpc.Tracker(port=0) as tracker:
        joining = {"key": "k", "name": "pi10", "tracker_addr": ("127.0.0.1", tracker.port)}
        with rpc.Server(port=0, cache_dir=tmp_path, **joining):
            command = [sys.executable, "-c", _LOOK_UP, f"127.0.0.1:{tracker.port}", "k"]
            subprocess.run([*command, "pi10", "", "20"], check=True)
            other = subprocess.run([*command, "pi1", "", "0"], capture_output=True, text=True)
    assert "does not list it" in other.stderr


def test_without_systemd_it_gives_the_command(board):
    shutil.rmtree(board.systemd / "run")
    error = board.deploy(*board.service, status=1).err
    assert "systemd is not running" in error
    assert ("setpriv --no-new-privs /" in error) == os.path.exists("/usr/bin/setpriv")
    assert f"current/bin/packcall server --host=127.0.0.1 --port={board.port}" in error
    assert board.version() == "1"


def test_a_unit_written_by_hand_is_not_replaced(board):
    board.unit.write_text("[Service]\n")
    assert "written by hand" in board.deploy(*board.service, status=1).err
    assert board.unit.read_text() == "[Service]\n"


def test_systemd_accepts_the_unit_and_reads_awkward_text_as_text(tmp_path):
    if not shutil.which("systemd-analyze"):
        pytest.skip("needs systemd-analyze")
    unit = tmp_path / "packcall.service"
    unit.write_text(render(Path("/home", AWKWARD), {"name": AWKWARD}, 1000, Path("/home", AWKWARD)))
    verify = ["systemd-analyze", "verify", unit]
    done = subprocess.run(verify, capture_output=True, text=True)
    assert (done.returncode, done.stdout + done.stderr) == (0, "")

    dump = subprocess.run(
        verify, capture_output=True, text=True, env={"SYSTEMD_LOG_LEVEL": "debug"}
    )
    (line,) = re.findall("Command Line: (.*)", dump.stdout)
    # It shows the words as a shell would quote them. Each $$ becomes $ only when the unit starts.
    shown = re.sub(r"\\(.)", lambda m: "\n" if m[1] == "n" else m[1], line).replace("$$", "$")
    assert shown.endswith(f'"/home/{AWKWARD}/bin/packcall" server "--name={AWKWARD}"')


def test_systemd_finds_that_the_service_cannot_gain_privileges_but_has_its_devices(tmp_path):
    """test_virtual_board.py tries the same under a running systemd."""
    if not shutil.which("systemd-analyze"):
        pytest.skip("needs systemd-analyze")
    unit = tmp_path / "packcall.service"
    unit.write_text(render(Path("/home/pi/release"), {}, 1000, Path("/home/pi")))
    command = ["systemd-analyze", "security", "--offline=true", "--json=short", unit]
    checks = json.loads(subprocess.run(command, capture_output=True).stdout)
    found = {each["json_field"]: each["description"] for each in checks}
    assert found["NoNewPrivileges"] == "Service processes cannot acquire new privileges"
    assert found["ProtectHome"] == "Service has read-only access to home directories"
    assert "strict read-only access" in found["ProtectSystem"]
    assert found["PrivateDevices"] == "Service potentially has access to hardware devices"
    assert found["DeviceAllow"] == "Service has no device ACL"
