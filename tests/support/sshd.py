"""Debian's real sshd on loopback, as a board with a home folder of its own."""

import contextlib
import getpass
import os
import shlex
import shutil
import socket
import subprocess
import threading

import pytest

SSHD, DROPBEAR = "/usr/sbin/sshd", "/usr/sbin/dropbear"


class Sshd:
    """Logins get `home` as HOME, and find programs in `bin` and then in the system's folders.

    ssh reads the real ~/.ssh whatever HOME says. So `environment` puts an `ssh` first on the PATH
    that is the real one with this test's configuration, in which the board is also called `board`.
    """

    def __init__(self, folder, *settings, dropbear=False):
        ssh = shutil.which("ssh")
        if not (ssh and os.path.exists(SSHD)):
            pytest.skip("needs OpenSSH's client and server")
        if dropbear and not os.path.exists(DROPBEAR):
            pytest.skip("needs Dropbear")
        if os.geteuid() == 0:
            os.makedirs("/run/sshd", exist_ok=True)  # As Debian's service does before it starts.
        self.home, self.bin, client = folder / "home", folder / "bin", folder / "client"
        for each in self.home, self.bin, client:
            each.mkdir()
        # Logins take turns with the servers of a made-up machine, and not with other tests'.
        self._locks = folder / "system/run/lock"
        self._locks.mkdir(parents=True)
        self._locks.chmod(0o1777)
        for key in "host_key", "user_key":
            subprocess.run(["ssh-keygen", "-qted25519", "-N", "", "-f", folder / key], check=True)

        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self.destination = f"{getpass.getuser()}@127.0.0.1:{self.port}"
        self.environment = {"PATH": f"{client}:{os.environ['PATH']}"}
        self.log = folder / "sshd.log"
        self._config = _write(
            folder / "sshd_config",
            *settings,
            f'HostKey "{folder}/host_key"',
            f'AuthorizedKeysFile "{folder}/user_key.pub"',
            f'SetEnv "HOME={self.home}" "PATH={self.bin}:/usr/bin:/bin" '
            f'"PACKCALL_TEST_ROOT={folder}/system"',
            "StrictModes no",
            "PasswordAuthentication no",
            "PermitUserRC no",
        )
        _write(folder / "known_hosts", "board " + (folder / "host_key.pub").read_text())
        self.ssh_config = _write(
            folder / "ssh_config",
            "HostName 127.0.0.1",
            f"Port {self.port}",
            "HostKeyAlias board",
            f'UserKnownHostsFile "{folder}/known_hosts"',
            f'IdentityFile "{folder}/user_key"',
            "IdentitiesOnly yes",
            "IdentityAgent none",
            "BatchMode yes",
            "KexAlgorithms curve25519-sha256",
        )
        write_program(client / "ssh", f'exec {shlex.join([ssh, "-F", str(self.ssh_config)])} "$@"')
        self._command = [SSHD, "-i", "-f", self._config, "-E", self.log]
        if dropbear:
            self._command = self._dropbear(folder)
        #: An sshd for each connection so far.
        self.connections = []
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def _dropbear(self, folder):
        """It takes a user's home only from /etc/passwd, so a namespace gives it another file."""
        if subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode:
            pytest.skip("needs root, for a mount namespace")
        key = folder / "dropbear_key"
        convert = ["dropbearconvert", "openssh", "dropbear", folder / "host_key", key]
        subprocess.run(convert, check=True, capture_output=True)
        (self.home / ".ssh").mkdir(0o700)
        shutil.copy(folder / "user_key.pub", self.home / ".ssh/authorized_keys")
        users = _write(folder / "passwd", f"{getpass.getuser()}::0:0::{self.home}:/bin/sh")
        script = (
            'mount --bind "$0" /etc/passwd && mount --bind "$1" /run/lock && shift && exec "$@"'
        )
        inside = ["sh", "-c", script, users, self._locks]
        return ["unshare", "--mount", *inside, DROPBEAR, "-isB", "-r", key]

    def _serve(self):
        command = self._command
        with contextlib.suppress(OSError):
            while True:
                with self._listener.accept()[0] as sock:
                    self.connections.append(subprocess.Popen(command, stdin=sock, stdout=sock))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._thread.join()
        self._listener.close()
        for each in self.connections:
            each.kill()
            each.wait()


def write_program(path, script):
    path.parent.mkdir(parents=True, exist_ok=True)
    _write(path, "#!/bin/sh", script).chmod(0o755)


def _write(path, *lines):
    path.write_text("".join(f"{line}\n" for line in lines))
    return path
