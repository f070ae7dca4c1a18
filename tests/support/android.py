"""Debian's real adb and adbd, and a root that has only what Android's shell has.

That adbd gives a shell to anyone who reaches it. So it and adb run only in a network namespace of
their own, without vsock, and without this machine's USB. adb's server listens on a socket file,
which is how a test outside the namespace reaches it.
"""

import contextlib
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from support import network
from support.boards import eventually
from support.fixtures import ROOT
from support.machine import Machine
from support.sshd import write_program

DEBIAN = Path(os.environ.get("PACKCALL_TEST_ANDROID", ""))  # This is from tools/android-root.
SHELL_USER = 2000

_HOME = "data/local/tmp/packcall"
_LIBRARIES = f"usr/lib/{os.uname().machine}-linux-gnu"
# The tools' glibc lies where no loader looks, so packcall cannot lean on it.
_LOAD = "/system/lib64/ld-linux* --library-path /system/lib64:/system/lib64/android"


def entering(root, *mounts):
    """Return a script that goes into a root, and runs its arguments. It needs a mount namespace."""
    devices = [(f"/dev/{name}", f"dev/{name}") for name in ("null", "zero", "urandom")]
    steps = [f"cd {shlex.quote(str(root))}", "mount -t proc proc proc", "mount -t tmpfs tmpfs dev"]
    steps += ["touch dev/null dev/zero dev/urandom"]
    steps += [shlex.join(["mount", "--bind", str(x), to]) for x, to in (*devices, *mounts)]
    return " && ".join([*steps, 'exec chroot "$@"'])


class Desk:
    """A laptop's adb, with the phones that are plugged into it."""

    def __init__(self, folder, host, cleanup):
        self._folder, self.host, self._cleanup = folder, host, cleanup
        self._ports = iter(range(6001, 7000))  # adb would take 5555 to 5585 for emulators.
        self._confine = folder / "confine"
        compile = ["cc", "-static", "-D_GNU_SOURCE", "-Wall", "-Wextra", "-Werror", "-o"]
        subprocess.run([*compile, self._confine, ROOT / "tests/android/confine.c"], check=True)
        vsock = "import socket; socket.socket(socket.AF_VSOCK)"
        tried = self.start(sys.executable, "-c", vsock, stderr=subprocess.PIPE).communicate()[1]
        assert b"Address family not supported" in tried, "adbd must not start where it has vsock"
        inside = [*host.prefix, str(self._confine), "sh", "-c", entering(DEBIAN, (folder, "run"))]
        write_program(
            folder / "bin/adb",
            '[ "$ADB_SERVER_SOCKET" ] && export ADB_SERVER_SOCKET=localfilesystem:/run/socket\n'
            f'HOME=/run TMPDIR=/run ADB_MDNS=0 exec {shlex.join(inside)} sh . /usr/bin/adb "$@"',
        )
        self.environment = {
            "PATH": f"{folder / 'bin'}:{os.environ['PATH']}",
            "ADB_SERVER_SOCKET": f"localfilesystem:{folder}/socket",
        }

    def adb(self, *words, **options):
        command, environment = [self._folder / "bin/adb", *words], os.environ | self.environment
        options = {"env": environment, "input": "", "timeout": 30, **options}
        return subprocess.run(command, capture_output=True, text=True, **options)

    def start(self, *command, **options):
        """Start a program in the namespace, which ends with the desk."""
        process = subprocess.Popen([*self.host.prefix, self._confine, *command], **options)
        self._cleanup.callback(process.wait)
        self._cleanup.callback(process.kill)
        return process

    def ports(self):
        listed = self.host.run("ss", "-Hlntu", capture_output=True).stdout.splitlines()
        return {int(line.split()[4].rpartition(":")[2]) for line in listed}

    def new_phone(self, root):
        """Boot a phone, which is not plugged in yet."""
        port, binaries = next(self._ports), root / "system/bin"
        root.chmod(0o755)
        Machine(root).phone()
        for name in "proc", "sys", "dev", "system/lib64", "data/local/tmp":
            (root / name).mkdir(parents=True, exist_ok=True)
        os.chown(root / "data/local/tmp", SHELL_USER, SHELL_USER)
        (root / "bin").symlink_to("system/bin")
        shutil.copy(DEBIAN / "usr/bin/mksh-static", binaries / "sh")
        shutil.copy(DEBIAN / "usr/bin/toybox", binaries)
        shutil.copy(DEBIAN / "usr/lib/android-sdk/platform-tools/adbd", binaries)
        shutil.copy(self._confine, binaries)
        write_program(binaries / "tool", f'exec {_LOAD} /system/bin/toybox "${{0##*/}}" "$@"')
        for name in subprocess.check_output(["chroot", DEBIAN, "toybox"], text=True).split():
            if not (binaries / name).exists():
                (binaries / name).symlink_to("tool")
        mounts = (DEBIAN / _LIBRARIES, "system/lib64"), ("/sys", "sys")
        boot = self.start(
            *("unshare", "--mount", "--uts", "--pid", "--kill-child", "sh", "-c"),
            f"hostname localhost && {entering(root, *mounts)}",
            *("sh", f"--userspec={SHELL_USER}:{SHELL_USER}", ".", "/bin/confine", "--shell"),
            *("/bin/sh", "-c", f"umask 0; export PATH=/system/bin; {_LOAD} /bin/adbd; exit"),
            env={"PATH": os.environ["PATH"], "ADBD_PORT": str(port)},
            stderr=subprocess.DEVNULL,
        )
        eventually(lambda: port in self.ports())
        return Phone(self, root, port, psutil.Process(boot.pid))


class Phone:
    def __init__(self, desk, root, port, boot):
        self.desk, self.root, self.port, self._boot = desk, root, port, boot
        self.serial = f"127.0.0.1:{port}"
        self.url = f"adb://{self.serial}"
        self._own = set(boot.children(recursive=True))

    def plug_in(self):
        assert "connected to" in self.desk.adb("connect", self.serial).stdout
        return self

    def unplug(self):
        self.desk.adb("disconnect", self.serial)

    def shell(self, script):
        return self.desk.adb("-s", self.serial, "shell", script)

    def leftovers(self):
        """Return what runs on it besides adbd, and what is in its temporary folder."""
        running = set(self._boot.children(recursive=True)) - self._own
        return [*running, *set(self.root.glob("data/local/tmp/*")) - {self.root / _HOME}]


@contextlib.contextmanager
def new_desk():
    with contextlib.ExitStack() as cleanup:
        # A socket's path must be short.
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
        (host,) = cleanup.enter_context(network.hosts(1))
        cleanup.callback(_end_servers, host.prefix[-1])
        yield Desk(folder, host, cleanup)


def _end_servers(namespace):
    """adb's servers leave their parents. Whatever is in the namespace, the desk started."""
    for pid in subprocess.check_output(["ip", "netns", "pids", namespace]).split():
        with contextlib.suppress(ProcessLookupError):
            os.kill(int(pid), signal.SIGKILL)
