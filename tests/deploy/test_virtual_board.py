"""A board's life, on the whole emulated system that tools/board-image makes.

The tests share one board, and each starts from what the one before it left.
"""

import os
import shlex
import shutil
import socket
import subprocess
import time
from pathlib import Path

import pytest

import packcall
from packcall import rpc
from packcall._deploy import _connection
from packcall._deploy._connection import DeployError
from support.released import RELEASES, installed_release
from support.sshd import write_program

pytestmark = [pytest.mark.virtual_board, pytest.mark.timeout(1800)]

ROOT = Path(__file__).parents[2]
IMAGE = ROOT / ".venv/board"
WHEELS = ROOT / "dist"
TRACKER = "10.0.2.100:9190"  # The board reaches this, and nothing else.
PATIENCE = 600
SHELL = """
#include <packcall/packcall.h>
#include <stdlib.h>
PC_EXPORT(status_of)(void *context, const PCValue *args, int32_t count, PCValue *result) {
    *result = pc_int(system(pc_value_span(args).data));
    return 0;
}
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


class VirtualBoard:
    def __init__(self, folder, tracker, credentials):
        self.folder, self.tracker_port = folder, tracker.port
        self.lab = rpc.connect_tracker("127.0.0.1", tracker.port, credentials=credentials)
        self.ssh_port, self.port = free_port(), free_port()
        self.service = {
            "tracker": TRACKER,
            "key": "virtual",
            "custom_addr": f"127.0.0.1:{self.port}",
            "credentials": str(credentials),
        }
        subprocess.run(["cp", "--sparse=always", IMAGE / "disk", folder], check=True)
        options = [
            *("-F/dev/null", f"-p{self.ssh_port}", f"-i{IMAGE}/key", "-oHostName=127.0.0.1"),
            *("-oBatchMode=yes", "-oHostKeyAlias=virtual", "-oIdentityAgent=none"),
            f"-oUserKnownHostsFile={IMAGE}/known_hosts",
        ]
        write_program(folder / "ssh", f'exec {shlex.join([shutil.which("ssh"), *options])} "$@"')

    def switch_on(self):
        network = (
            f"user,id=net,restrict=on,hostfwd=tcp:127.0.0.1:{self.ssh_port}-:22,"
            f"hostfwd=tcp:127.0.0.1:{self.port}-:9090,"
            f"guestfwd=tcp:{TRACKER}-cmd:nc -N 127.0.0.1 {self.tracker_port}"
        )
        command = [
            *("nice", "-n19", "qemu-system-aarch64", "-M", "virt", "-cpu", "cortex-a72"),
            *("-m", "1G", "-nodefaults", "-display", "none", "-serial", "file:console.log"),
            *("-kernel", IMAGE / "kernel", "-append"),
            "root=/dev/nvme0n1 rootwait rw quiet init=/lib/systemd/systemd",
            *("-drive", "file=disk,format=raw,if=none,id=card"),
            *("-device", "nvme,drive=card,serial=card"),
            *("-netdev", network, "-device", "virtio-net-device,netdev=net"),
        ]
        self.qemu = subprocess.Popen(command, cwd=self.folder, stdin=subprocess.DEVNULL)
        self.wait(lambda: self.run("true", check=False).returncode == 0)

    def cut_the_power(self):
        self.qemu.kill()
        self.qemu.wait()

    def wait(self, condition):
        deadline = time.monotonic() + PATIENCE
        while not condition():
            assert self.qemu.poll() is None
            assert time.monotonic() < deadline, (self.folder / "console.log").read_text()
            time.sleep(1)

    def run(self, script, check=True):
        command = ["ssh", "-oConnectTimeout=10", "root@virtual", script]
        return subprocess.run(command, capture_output=True, text=True, check=check)

    def deploy(self, user="pi", **options):
        return packcall.deploy(
            f"{user}@virtual", from_=WHEELS, sudo_password="raspberry", **options
        )

    def serving(self):
        """Open a session through the tracker, and give the service's command."""
        self.wait(lambda: self.lab.summary().boards)
        with self.lab.request("virtual", timeout=PATIENCE) as session:
            assert session.get_function("packcall.board_facts")()["machine"] == "aarch64"
        return self.run("cat /proc/$(systemctl show -P MainPID packcall)/cmdline").stdout


@pytest.fixture(scope="module")
def virtual(tmp_path_factory):
    folder = tmp_path_factory.mktemp("virtual")
    rpc.keygen(credentials := folder / "lab.pem")
    with (
        rpc.Tracker(port=0, credentials=credentials) as tracker,
        pytest.MonkeyPatch.context() as patch,
    ):
        board = VirtualBoard(folder, tracker, credentials)
        patch.setenv("PATH", f"{folder}:{os.environ['PATH']}")
        try:
            board.switch_on()
            yield board
        finally:
            board.cut_the_power()


def test_a_board_with_no_python_joins_a_lab(virtual):
    assert not virtual.run("command -v python3 dbus-daemon sshd", check=False).stdout
    done = virtual.deploy(service=True, **virtual.service)
    assert done.ok, str(done)
    assert "conda-forge" in done.python
    assert done.service.registered
    assert any(each.summary.startswith("cython") for each in done.doctor.findings)
    assert done.release in virtual.serving()


def test_it_passes_its_self_test_through_dropbear(virtual):
    found = packcall.doctor(on="ssh://pi@virtual", self_test=True)
    assert found.healthy, str(found)
    assert {each.engine for each in found.self_test.trials} == {"native", "interpreter"}


def test_a_client_reaches_the_users_devices_but_not_root(virtual):
    """As on a Raspberry Pi, sudo wants no password and the user is logged in."""
    virtual.run(
        "echo 'pi ALL=(ALL) NOPASSWD: ALL' >> /etc/sudoers && echo > /home/pi/.profile && "
        "chown pi /home/pi/.profile && mknod -m660 /dev/vcio c 1 5 && chgrp video /dev/vcio"
    )
    library = virtual.folder / "shell.so"
    compiler = ["aarch64-linux-gnu-gcc", "-shared", "-fPIC", f"-I{ROOT}/ffi/include", "-xc", "-"]
    shutil.unpack_archive(next(WHEELS.glob("*-py3-*_aarch64.whl")), virtual.folder / "wheel", "zip")
    linking = [f"-L{virtual.folder}/wheel/packcall/ffi/lib", "-lpackcall", "-o", library]
    subprocess.run([*compiler, *linking], input=SHELL, text=True, check=True)
    login = ["ssh", "pi@virtual", "echo $$; exec cat"]
    with subprocess.Popen(login, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as shell:
        allowed = ["head -c1 /dev/vcio", "echo > /run/lock/x", "echo > $XDG_CACHE_HOME/x"]
        barred = [
            "sudo -n true",
            "echo >> /home/pi/.profile",
            "echo > /home/pi/.local/share/packcall/packcall.service",
            "ls /home/pi/.ssh",
            f"echo >> /proc/{int(shell.stdout.readline())}/root/home/pi/.profile",
        ]
        for script in barred:
            subprocess.run(["ssh", "pi@virtual", script], check=True)  # A login may do each.
        with virtual.lab.request("virtual", timeout=PATIENCE) as session:
            session.upload(library)
            status_of = session.load_module(library.name)["status_of"]
            assert [each for each in allowed + barred if status_of(each) == 0] == allowed
    virtual.run("sed -i /NOPASSWD/d /etc/sudoers")


def test_a_deploy_that_is_cut_off_leaves_the_old_version_serving(virtual, monkeypatch):
    before = virtual.serving()

    def cut(file, pipe):
        pipe.write(file.read(99))
        raise BrokenPipeError

    monkeypatch.setattr(_connection.shutil, "copyfileobj", cut)
    with pytest.raises(DeployError, match="did not arrive whole"):
        virtual.deploy(force=True)
    assert virtual.serving() == before


def test_it_is_back_in_the_tracker_after_a_power_cut(virtual):
    before = virtual.serving()
    virtual.cut_the_power()
    virtual.switch_on()
    assert virtual.serving() == before


def test_the_manuals_commands_remove_it(virtual):
    virtual.run("cp -a /home/pi/.local/share/packcall/pythons/* /python")  # The next test needs it.
    manual = (ROOT / "docs/how-to/deploy.md").read_text()
    commands = manual.partition("To remove everything, on the board:\n\n")[2].partition("\n\n")[0]
    virtual.run("set -e; HOME=/home/pi\n" + commands.replace("sudo ", ""))
    virtual.wait(lambda: not virtual.lab.summary().boards)
    left = virtual.run("ls -R /etc/systemd/system /home/pi/.local /home/pi/.cache", check=False)
    assert "packcall" not in left.stdout


@pytest.mark.parametrize("commit", RELEASES)
def test_a_release_is_upgraded(virtual, commit):
    """The first release needs a Python there, and without dbus it needs root.

    Neither can join today's tracker, so the service has none.
    """
    released, credentials = installed_release(commit), virtual.service["credentials"]
    virtual.run("rm -rf /root/.local/share/packcall /etc/systemd/system/packcall.service")
    command = [released / "bin/python", "-m", "packcall", "deploy", "root@virtual", "--service"]
    command += ["--python=/python/bin/python3", f"--from={released}/source"]
    subprocess.run([*command, f"--credentials={credentials}"], cwd=virtual.folder, check=True)
    with pytest.raises(rpc.RPCError, match="packcall deploy"):
        rpc.connect("127.0.0.1", virtual.port, credentials=credentials)
    new = virtual.deploy("root", python="/python/bin/python3")
    assert (new.ok, new.action, new.service.action) == (True, "install", "start"), str(new)
    with rpc.connect("127.0.0.1", virtual.port, credentials=credentials) as session:
        assert session.get_function("packcall.board_facts")()["machine"] == "aarch64"
