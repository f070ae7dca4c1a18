"""What each kind of board is given."""

import functools
import http.server
import os
import shutil
import threading

import pytest
from msgspec.structs import replace

from packcall._deploy._errors import DeployError
from packcall._deploy._source import declared_requirements, locate, source_at
from packcall._deploy._survey import Board, choose
from packcall._deploy._wheels import download, requirements_for
from support.wheels import write_wheel

pytestmark = pytest.mark.one_binding

BOOKWORM = Board("aarch64", (2, 36), "/usr/bin/python3", (3, 11, 2))
BULLSEYE = Board("aarch64", (2, 31), "/usr/bin/python3", (3, 9, 2))
MENDEL = Board("aarch64", (2, 28), "/usr/bin/python3", (3, 7, 3))


@pytest.mark.parametrize(
    ("board", "remedy"),
    [
        (MENDEL, r"CPython 3\.7\.3 .* needs CPython 3\.9 to 3\.11 .*--python"),
        (replace(BOOKWORM, bits=32), "32-bit system"),
        (replace(BOOKWORM, glibc=(0, 0)), "musl"),
        (replace(BOOKWORM, glibc=(2, 27)), "needs 2.28"),
        (replace(BOOKWORM, machine="riscv64"), "only for aarch64 and x86_64"),
        (replace(BOOKWORM, system="Darwin"), "only Linux"),
        (replace(BULLSEYE, python_version=(3, 12, 0)), "too new for tflite-runtime"),
    ],
)
def test_a_board_that_will_not_do_gets_a_remedy(board, remedy):
    with pytest.raises(DeployError, match=remedy):
        choose([board], "pi")


def test_a_newer_python_is_found_beside_an_old_one():
    newer = replace(MENDEL, python_version=(3, 9, 0))
    assert choose([MENDEL, newer, replace(newer, python_version=(3, 10, 0))], "pi") is newer


def test_the_engine_follows_glibc():
    declared = ["a; python_version < '3.10'", "b; extra == 'test'", "ai_edge_litert"]
    assert requirements_for(BOOKWORM, declared, ["c"]) == ["ai-edge-litert", "c"]
    assert requirements_for(BULLSEYE, declared, []) == ["a", "tflite-runtime<2.14", "numpy<2"]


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
def test_pip_resolves_for_the_board_and_never_asks_for_packcall(tmp_path, monkeypatch):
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
            wheels = download(BULLSEYE, ["plugin"], ours, None, tmp_path)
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
