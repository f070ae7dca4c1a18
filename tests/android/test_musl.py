"""A board like Alpine, with only BusyBox and musl, through a real sshd."""

import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

import modelgen
import packcall
from packcall.runtime._system import user_cache
from support.android import DEBIAN, entering
from support.sshd import Sshd, write_program

pytestmark = pytest.mark.timeout(600)


@pytest.fixture(scope="module")
def board(environment, tmp_path_factory):
    folder, root = tmp_path_factory.mktemp("sshd"), tmp_path_factory.mktemp("root")
    for name in "bin", "dev", "lib", "proc", "root", "sys", "tmp", "usr/bin", "usr/local/bin":
        (root / name).mkdir(parents=True)
    shutil.copy(DEBIAN / "usr/bin/busybox", root / "bin")
    shutil.copy(next(DEBIAN.glob("usr/lib/ld-musl-*")), root / "lib")
    subprocess.run(["chroot", root, "/bin/busybox", "--install", "-s", "/bin"], check=True)
    enter = shlex.join(["/usr/bin/unshare", "--mount", "sh", "-c", entering(root, ("/sys", "sys"))])
    fresh = "/bin/env -i HOME=/root PATH=/usr/local/bin:/bin"
    write_program(
        folder / "enter",
        f'PATH=$PATH:/usr/sbin exec {enter} sh . {fresh} /bin/sh -c "$SSH_ORIGINAL_COMMAND"',
    )
    with Sshd(folder, f"ForceCommand {folder}/enter") as sshd:
        environment(sshd.environment)
        yield sshd


def test_it_gets_the_native_engine_and_a_command(board, laptop):
    done = laptop.json("deploy", "board")
    assert (done["ok"], done["command"]) == (True, "/usr/local/bin/packcall")
    assert done["python"].endswith("with glibc 2.34, as the board has no glibc")
    assert subprocess.check_output(["ssh", "board", "packcall --version"]).startswith(b"packcall")
    model = modelgen.mobilenet_v2(size=32)
    with packcall.Board("ssh://board").open() as session:
        assert packcall.bench(model, on=session, runs=3, profile=True).engine == "native"
        with pytest.raises(packcall.DeviceUnavailableError, match="a Linux without glibc"):
            packcall.bench(model, on=session, target="gpu")


def test_only_a_python_with_a_glibc_may_be_named(board, laptop):
    brought = laptop.json("deploy", "board", "--dry-run")["board"]["python"]
    assert laptop.json("deploy", "board", "--dry-run", "--python", brought)["action"] == "keep"
    archive = next(Path(user_cache("pythons")).glob(f"{Path(brought).parents[1].name}.*"))
    plan = laptop.json("deploy", "board", "--dry-run", "--python", archive)
    assert plan["board"]["glibc"] == [2, 34]
