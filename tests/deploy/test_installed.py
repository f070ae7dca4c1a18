"""With no --from, a board gets the packcall that is installed, however it was installed."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from msgspec.structs import replace

from packcall._deploy import _source
from packcall._deploy._survey import Board
from support.fixtures import ROOT
from support.wheels import write_packcall

pytestmark = pytest.mark.one_binding

PI = Board("aarch64", (2, 36), "python3", (3, 9, 2))


def set_traps(folder):
    """Make a folder look like a checkout, with a newer wheel. Its programs leave a mark if run."""
    (folder / "ffi/include/packcall").mkdir(parents=True, exist_ok=True)
    (folder / "tools").mkdir(exist_ok=True)
    for name in "tools/wheels", "pip.py", "uv.py", "venv.py", "auditwheel.py":
        (folder / name).write_text(f"open({str(folder / 'ran')!r}, 'w')")
    write_packcall(folder, "99")


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """Install the made-up packcall from a folder of traps, and return its metadata's folder."""
    origin, site = tmp_path / "origin", tmp_path / "site"
    with zipfile.ZipFile(write_packcall(origin, "1")) as wheel:
        wheel.extractall(site)
    shutil.move(site / "packcall-1.data/purelib/packcall/rpc.py", site / "packcall")
    set_traps(origin)
    monkeypatch.chdir(origin)
    monkeypatch.setattr(_source, "_PACKAGE", site / "packcall")
    return site / "packcall-1.dist-info"


@pytest.mark.slow
@pytest.mark.parametrize(
    "record",
    [
        {"url": "{}/packcall-1-py3-none-any.whl", "archive_info": {}},
        {"url": "{}", "dir_info": {}},
        {"url": "{}", "vcs_info": {"vcs": "git", "commit_id": "0" * 40}},
        None,
    ],
    ids=["wheel", "folder", "git", "index"],
)
def test_nothing_comes_from_its_origin_or_the_current_folder(board, installed, record):
    if record:
        url = record["url"].format(Path.cwd().as_uri())
        (installed / "direct_url.json").write_text(json.dumps(record | {"url": url}))
    board.wheels = None
    assert board.json()["wheels"][0] == "packcall-1-py3-none-any.whl"
    assert (board.version(), Path("ran").exists()) == ("1", False)


@pytest.mark.slow
def test_a_change_to_the_install_is_deployed_and_no_other(board, installed):
    board.wheels = None
    board.deploy()
    write_packcall(Path.cwd(), "100")
    assert board.json()["action"] == "keep"
    program = installed.with_name("packcall") / "cli.py"
    program.write_text(program.read_text().replace("('1',", "('mended',"))
    assert (board.json()["action"], board.version()) == ("install", "mended")


@pytest.mark.parametrize(
    ("tag", "board", "is_built"),
    [
        ("py3-none-manylinux_2_17_aarch64", PI, False),
        ("py3-none-manylinux_2_17_x86_64", PI, True),
        ("cp311-cp311-manylinux_2_17_aarch64", PI, False),
        ("cp39-cp39-linux_aarch64", replace(PI, glibc=(2, 34)), False),
        ("cp39-cp39-linux_aarch64", replace(PI, glibc=(2, 31)), True),
    ],
)
def test_libraries_are_built_again_unless_the_board_can_run_them(
    installed, monkeypatch, tag, board, is_built
):
    monkeypatch.setattr(_source, "glibc_version", lambda: "2.36")
    (installed.parent / "packcall/lib.so").write_text("GLIBC_2.2.5 GLIBC_2.34 GLIBC_2.17")
    (installed / "WHEEL").write_text(f"Tag: {tag}\n")
    described = str(_source.source_at(_source.locate(None), board))
    assert described.endswith("built for aarch64") == is_built


def test_an_editable_install_is_its_checkout(monkeypatch):
    monkeypatch.setattr(_source, "_PACKAGE", ROOT / "api")
    assert str(_source.source_at(_source.locate(None), PI)).endswith(f"built from {ROOT}")


@pytest.mark.very_slow
@pytest.mark.timeout(600)
def test_a_real_install_serves_this_architecture_and_another(real_board, tmp_path):
    checkout, site = tmp_path / "checkout", tmp_path / "site"
    shutil.copytree(ROOT, checkout, ignore=shutil.ignore_patterns(".*", "build", "dist", "*.so"))
    install = [sys.executable, "-m", "pip", "install", "--no-deps", f"--target={site}", checkout]
    subprocess.run(install, env=os.environ | {"PACKCALL_BUILD": "ctypes"}, check=True)
    for name in "api/__init__.py", "ffi/core/error.c":
        (checkout / name).write_text("It was edited since.")
    set_traps(checkout)

    def run(code, *args):
        environment = os.environ | {"PYTHONPATH": str(site), "PACKCALL_BACKEND": "auto"}
        (script := tmp_path / "script.py").write_text(code)
        command = [sys.executable, script, *map(str, args)]
        return subprocess.check_output(command, cwd=checkout, env=environment, text=True).strip()

    def files_in(package):
        files = (each for each in package.rglob("*") if each.suffix != ".pyc")
        return {each.relative_to(package): each.read_bytes() for each in files if each.is_file()}

    deploy = "import sys, packcall; assert packcall.deploy(sys.argv[1]).ok"
    run(deploy, real_board.sshd.destination)
    (sent,) = real_board.root.glob("current/lib/*/site-packages/packcall")
    ours = files_in(site / "packcall")
    assert files_in(sent) == ours

    other = "x86_64" if os.uname().machine == "aarch64" else "aarch64"
    build = (
        "import pathlib, sys; from packcall._deploy._source import Board, locate, source_at\n"
        "board = Board(sys.argv[1], (2, 28), 'python3', (3, 8, 0))\n"
        "print(source_at(locate(None), board).wheel(pathlib.Path(sys.argv[2]), len))"
    )
    wheel = run(build, other, tmp_path / "scratch")
    assert wheel.endswith(f"manylinux_2_17_{other}.whl")
    shutil.unpack_archive(wheel, tmp_path / "other", "zip")
    theirs = files_in(tmp_path / "other/packcall")
    assert theirs.keys() == ours.keys()
    assert {name.suffix for name in ours if theirs[name] != ours[name]} == {".so"}
    assert not (checkout / "ran").exists()
