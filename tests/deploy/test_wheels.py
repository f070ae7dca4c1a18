"""What each kind of board is given."""

import functools
import http.server
import importlib.metadata
import os
import shutil
import threading
from pathlib import Path

import pytest
from msgspec.structs import replace

from packcall._deploy import _wheels
from packcall._deploy._choice import Choices, choose
from packcall._deploy._connection import DeployError
from packcall._deploy._python import from_conda_forge
from packcall._deploy._source import locate, source_at
from packcall._deploy._survey import Board, Survey, dotted, obstacle
from packcall._deploy._wheels import declared_requirements, download, gather, requirements_for
from packcall.runtime._pairings import PAIRINGS
from support.wheels import write_wheel

pytestmark = pytest.mark.one_binding

BOOKWORM = Board("aarch64", (2, 36), "/usr/bin/python3", (3, 11, 2))
BULLSEYE = Board("aarch64", (2, 31), "/usr/bin/python3", (3, 9, 2))
MENDEL = Board("aarch64", (2, 28), "/usr/bin/python3", (3, 7, 3))


ROOT = Path(__file__).parents[2]
TRIXIE = Board("aarch64", (2, 41), "/usr/bin/python3", (3, 13, 5))


def chosen(board, *extra, python="", cython=(), others=()):
    survey = Survey(replace(board, python="", python_version=()), "/packcall")
    found = [each for each in (board, *others) if each.python]
    choice = choose(survey, found, Choices(python, list(extra)), None, cython)
    how = "bring" if choice.portable else "use"
    return f"{how} 3.{choice.board.python_version[1]}: {' '.join(choice.runtimes[0].requirements)}"


@pytest.mark.parametrize(
    ("board", "remedy"),
    [
        (replace(BOOKWORM, bits=32), "Raspberry Pi OS (64-bit)"),
        (replace(BOOKWORM, glibc=()), "musl"),
        (replace(BOOKWORM, glibc=(2, 27)), "needs 2.28"),
        (replace(BOOKWORM, machine="riscv64"), "only for aarch64 and x86_64"),
        (replace(BOOKWORM, system="Darwin"), "only Linux"),
    ],
)
def test_a_board_that_will_not_do_gets_a_remedy(board, remedy):
    assert remedy in obstacle(board)


@pytest.mark.parametrize(
    ("board", "library", "expected"),
    [
        (BOOKWORM, "", "use 3.11: ai-edge-litert<=2.4.1"),
        (BULLSEYE, "", "use 3.9: tflite-runtime==2.13.0 numpy<2"),
        (MENDEL, "", "bring 3.10: tflite-runtime==2.13.0 numpy<2"),
        (MENDEL, "16.0", "bring 3.9: tflite-runtime==2.9.1 numpy<2"),
        (BOOKWORM, "16.0", "bring 3.9: tflite-runtime==2.9.1 numpy<2"),
        (TRIXIE, "16.0tf2.17.1-1", "bring 3.11: tflite-runtime==2.14.0 numpy<2"),
        (BOOKWORM, "16.0TF2.19.1-1", "use 3.11: ai-edge-litert==2.0.2"),
        (TRIXIE, "16.0tf2.19.1-1", "use 3.13: ai-edge-litert==2.1.6"),
        (MENDEL, "16.0tf2.19.1-1", "bring 3.10: tflite-runtime==2.13.0 numpy<2"),
    ],
)
def test_the_python_and_runtime_follow_glibc_and_libedgetpu(board, library, expected):
    assert chosen(replace(board, libedgetpu=library)) == expected


@pytest.mark.parametrize(
    ("pin", "expected"),
    [
        ("tflite-runtime==2.11.0", "bring 3.9: numpy<2 {}"),
        ("tflite-runtime", "bring 3.10: tflite-runtime==2.13.0 numpy<2 {}"),
        ("ai-edge-litert==2.2.0", "use 3.11: {}"),
        (
            "tflite-runtime @ file:///tflite_runtime-2.17-cp312-cp312-any.whl",
            "bring 3.12: numpy<2 {}",
        ),
    ],
)
def test_a_pinned_runtime_is_the_only_one_and_gets_its_python(pin, expected):
    assert chosen(BOOKWORM, pin) == expected.format(pin)


def test_a_python_is_brought_for_the_cython_wheel_and_only_if_none_there_will_do():
    assert chosen(replace(BOOKWORM, python=""), cython=[13]).startswith("bring 3.13")
    assert chosen(MENDEL, cython=[13, 9]).startswith("bring 3.9")
    assert chosen(MENDEL, others=[replace(MENDEL, python_version=(3, 9, 0))]).startswith("use 3.9")


def test_a_python_that_is_named_is_not_replaced():
    assert "litert" in chosen(replace(BOOKWORM, libedgetpu="16.0"), python="python3")
    with pytest.raises(DeployError, match=r"3\.7\.3, .* CPython 3\.9 to 3\.10\. .*--forget"):
        chosen(MENDEL, python="python3")


def test_a_board_gets_neither_the_declared_runtime_nor_the_laptops_tools():
    declared = ["a; python_version < '3.10'", "b; extra == 'test'", "ai_edge_litert", "uv"]
    assert (requirements_for(BOOKWORM, declared), requirements_for(BULLSEYE, declared)) == (
        [],
        ["a"],
    )


def test_the_manual_prints_the_table_and_each_row_has_its_pythons():
    rows = [
        f"| {x.library} | `{x.requirement}` | {x.python_text} | {dotted(x.glibc)} |"
        for x in PAIRINGS
    ]
    assert "\n".join(rows) + "\n\n" in (ROOT / "docs/reference/boards.md").read_text()
    for minor in {minor for row in PAIRINGS for minor in row.pythons}:
        assert all(from_conda_forge(each, minor).packages for each in ("aarch64", "x86_64"))


@pytest.mark.very_slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize("machine", ["aarch64", "x86_64"])
def test_every_row_resolves_for_its_first_and_last_python(machine, tmp_path, monkeypatch):
    monkeypatch.setattr(_wheels, "_pips_settings", functools.cache(_wheels._pips_settings))
    ours, declared = write_wheel(tmp_path, "packcall"), importlib.metadata.requires("packcall")
    for row in PAIRINGS:
        for minor in {row.pythons[0], row.pythons[-1]}:
            board = Board(machine, max(row.glibc, (2, 28)), "python3", (3, minor, 2))
            wanted = [*requirements_for(board, declared), row.requirement]
            wanted += ["numpy<2"] * (row.package == "tflite-runtime")
            assert any(x.startswith(row.package) for x in _wheels.resolve(board, wanted, ours, []))


def test_the_best_wheel_of_a_folder_is_taken(tmp_path):
    def write(version, tag):
        return write_wheel(tmp_path, "packcall", version=version, tag=tag)

    write("0.9", "cp39-cp39-manylinux_2_17_aarch64")
    write("0.11", "py3-none-manylinux_2_17_x86_64")
    portable = write("0.10", "py3-none-manylinux_2_17_aarch64")
    cython = write("0.10", "cp311-cp311-manylinux_2_17_aarch64")
    assert source_at(tmp_path, BOOKWORM).path == cython
    assert source_at(tmp_path, BULLSEYE).path == portable
    with pytest.raises(DeployError, match="`make wheels` builds one"):
        source_at(cython, BULLSEYE)


def test_sources_that_are_not_are_refused(tmp_path):
    with pytest.raises(DeployError, match="not a checkout"):
        locate(str(tmp_path))
    (tmp_path / "packcall-1-py3-none-any.whl").write_text("half")
    with pytest.raises(DeployError, match="damaged"):
        declared_requirements(tmp_path / "packcall-1-py3-none-any.whl")


def test_a_checkout_is_known_by_its_sources_alone(tmp_path):
    for name in "tools/wheels", "ffi/include/packcall/packcall.h", "ffi/a.pyc", "ffi/lib/a.so":
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    checkout = source_at(locate(str(tmp_path)), BOOKWORM)
    before = checkout.contents()
    (tmp_path / "ffi/a.pyc").write_text("new")
    assert checkout.contents() == before
    (tmp_path / "ffi/include/packcall/packcall.h").write_text("new")
    assert checkout.contents() != before


@pytest.mark.slow
def test_wheels_are_resolved_for_the_board_and_packcall_is_never_asked_for(tmp_path, monkeypatch):
    index, asked = tmp_path / "index", []
    index.mkdir()
    requires = [
        "packcall",
        "arm; platform_machine == 'aarch64' and python_full_version == '3.9.2'",
        "absent; python_full_version != '3.9.2'",
    ]
    plugin = write_wheel(index / "plugin", "plugin", requires=requires)
    fits = write_wheel(index / "arm", "arm", tag="cp39-cp39-manylinux2014_aarch64")
    write_wheel(index / "arm", "arm", version="2", tag="cp39-cp39-manylinux_2_34_aarch64")
    ours = write_wheel(tmp_path / "our wheels", "packcall")

    class Index(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            asked.append(self.path)

    handler = functools.partial(Index, directory=index)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        for name in [name for name in os.environ if name.startswith("PIP_")]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
        monkeypatch.setenv("PIP_NO_CACHE_DIR", "1")
        monkeypatch.setenv("PIP_INDEX_URL", f"http://127.0.0.1:{server.server_port}")
        try:
            wheels = download(BULLSEYE, ["plugin"], ours, None, tmp_path / "got")
            shutil.copytree(plugin.parent, ours.parent, dirs_exist_ok=True)
            shutil.copy(fits, ours.parent)
            (scratch := tmp_path / "scratch").mkdir()
            requests = len(asked)
            assert len(download(BULLSEYE, ["plugin"], ours, ours.parent, scratch)) == 2
            assert len(asked) == requests  # The folder had them all.
        finally:
            server.shutdown()
    assert [wheel.name for wheel in wheels] == [fits.name, plugin.name]
    assert {path.split("/")[1] for path in asked} == {"plugin", "arm"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("extra", "expected"),
    [
        (["tvm==0.27.*"], ["apache_tvm-0.27", "apache_tvm_ffi-2"]),
        (["tvm @ {old}"], ["apache_tvm-0.27", "apache_tvm_ffi-2"]),
        (["tvm", "apache-tvm-ffi==1"], ["apache_tvm_ffi-1", "apache_tvm-0.28", "apache_tvm_ffi-1"]),
    ],
)
def test_a_board_with_python_3_9_gets_tvms_libraries_in_releases_that_match(
    tmp_path, monkeypatch, extra, expected
):
    monkeypatch.setattr(_wheels, "_pips_settings", lambda: (["--no-index"], {}))
    folder = tmp_path / "wheels"
    for name, version in ("packcall", "1"), ("numpy", "1"), ("tflite_runtime", "2.13.0"):
        write_wheel(folder, name, version=version)
    library = {"tvm/lib/libtvm_runtime.so": ""}
    tvm = functools.partial(write_wheel, folder, "apache_tvm", library, python=">=3.10")
    old = tvm(version="0.27", requires=["apache-tvm-ffi<3", "unsent"])
    tvm(version="0.28", requires=["apache-tvm-ffi", "apache-tvm-ffi>1; extra == 'new'"])
    for version in "123":
        write_wheel(folder, "apache_tvm_ffi", {"tvm_ffi/lib/libtvm_ffi.so": ""}, version=version)
    choices = Choices("", [each.format(old=old.as_uri()) for each in extra])
    choice = choose(Survey(BULLSEYE, "/packcall"), [BULLSEYE], choices)
    wheels = gather(choice, source_at(folder, BULLSEYE).path, folder, tmp_path / "scratch")
    assert choice.board.python_version == (3, 9, 2)
    names = [each.name.partition("-py3")[0] for each in wheels]
    assert [name for name in names if "tvm" in name] == expected
