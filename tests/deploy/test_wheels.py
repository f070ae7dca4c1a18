"""What each kind of board is given."""

import functools
import hashlib
import http.server
import importlib.metadata
import os
import shutil
import ssl
import subprocess
import threading
from pathlib import Path

import pytest
from msgspec.structs import replace

from packcall._deploy import _pip, _wheels
from packcall._deploy._choice import Choices, choose
from packcall._deploy._connection import DeployError
from packcall._deploy._python import _Channel, from_conda_forge
from packcall._deploy._source import locate, source_at
from packcall._deploy._survey import Board, Survey, dotted, obstacle
from packcall._deploy._wheels import (
    Supply,
    declared_requirements,
    download,
    gather,
    requirements_for,
)
from packcall.runtime._pairings import PAIRINGS
from support.wheels import write_wheel

pytestmark = pytest.mark.one_binding

BOOKWORM = Board("aarch64", (2, 36), "/usr/bin/python3", (3, 11, 2))
BULLSEYE = Board("aarch64", (2, 31), "/usr/bin/python3", (3, 9, 2))
MENDEL = Board("aarch64", (2, 28), "/usr/bin/python3", (3, 7, 3))


ROOT = Path(__file__).parents[2]
PHONE = Board("aarch64", (), system="Android")
TRIXIE = Board("aarch64", (2, 41), "/usr/bin/python3", (3, 13, 5))


def chosen(board, *extra, python="", cython=(), others=()):
    survey = Survey(replace(board, python="", python_version=()), "/packcall")
    found = [each for each in (board, *others) if each.python]
    choice = choose(survey, found, Choices(python, list(extra)), None, cython)
    how = "bring" if choice.portable else "use"
    glibc = " and glibc" if choice.portable and choice.portable.has_glibc else ""
    wanted = " ".join(choice.runtimes[0].requirements)
    return f"{how} 3.{choice.board.python_version[1]}{glibc}: {wanted}"


@pytest.mark.parametrize(
    ("board", "remedy"),
    [
        (replace(BOOKWORM, bits=32), "Raspberry Pi OS (64-bit)"),
        (replace(PHONE, machine="armv8l"), "32-bit Android"),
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
        (BULLSEYE, "", "bring 3.11 and glibc: ai-edge-litert<=2.4.1"),
        (PHONE, "", "bring 3.11 and glibc: ai-edge-litert<=2.4.1"),
        (replace(BOOKWORM, glibc=()), "", "bring 3.11 and glibc: ai-edge-litert<=2.4.1"),
        (BULLSEYE, "of no package", "use 3.9: tflite-runtime==2.13.0 numpy<2"),
        (BULLSEYE, "16.0tf2.17.1-1", "use 3.9: tflite-runtime==2.13.0 numpy<2"),
        (
            replace(MENDEL, glibc=(2, 27)),
            "16.0",
            "bring 3.9 and glibc: tflite-runtime==2.9.1 numpy<2",
        ),
        (MENDEL, "16.0", "bring 3.9: tflite-runtime==2.9.1 numpy<2"),
        (BOOKWORM, "16.0", "bring 3.9: tflite-runtime==2.9.1 numpy<2"),
        (TRIXIE, "16.0tf2.17.1-1", "bring 3.11: tflite-runtime==2.14.0 numpy<2"),
        (BOOKWORM, "16.0TF2.19.1-1", "use 3.11: ai-edge-litert==2.0.2"),
        (TRIXIE, "16.0tf2.19.1-1", "use 3.13: ai-edge-litert==2.1.6"),
        (MENDEL, "16.0tf2.19.1-1", "bring 3.11 and glibc: ai-edge-litert==2.0.2"),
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
    assert chosen(PHONE, cython=[9]).startswith("bring 3.11")  # 3.9 has no native engine.
    old = "tflite-runtime==2.13.0"
    assert chosen(MENDEL, old, cython=[13, 9]).startswith("bring 3.9:")
    newer = replace(MENDEL, python_version=(3, 9, 0))
    assert chosen(MENDEL, old, others=[newer]).startswith("use 3.9:")


def test_a_python_that_is_named_is_not_replaced():
    assert "litert" in chosen(replace(BOOKWORM, libedgetpu="16.0"), python="python3")
    with pytest.raises(DeployError, match=r"3\.7\.3, .* CPython 3\.9 to 3\.10\. .*--forget"):
        chosen(MENDEL, python="python3")
    assert chosen(BULLSEYE, python="python3") == "use 3.9: tflite-runtime==2.13.0 numpy<2"
    with pytest.raises(DeployError, match=r"has no glibc on this board.*--forget"):
        chosen(replace(BOOKWORM, glibc=()), python="python3")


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
    monkeypatch.setattr(_pip, "settings", functools.cache(_pip.settings))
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


def company_tls(folder):
    """Return a server's context for 127.0.0.1. The authority that signed it is in the folder."""
    new = ["openssl", "req", "-x509", "-nodes", "-newkey", "rsa:2048", "-subj"]
    authority = (
        "/CN=company",
        "-addext",
        "keyUsage=keyCertSign",
        "-keyout",
        "key",
        "-out",
        "authority.pem",
    )
    server = (
        "/CN=index",
        "-CA",
        "authority.pem",
        "-CAkey",
        "key",
        "-keyout",
        "own",
        "-out",
        "signed",
    )
    uses = "-addext", "subjectAltName=IP:127.0.0.1", "-addext", "basicConstraints=CA:false"
    for arguments in authority, server + uses:
        subprocess.run([*new, *arguments], cwd=folder, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "signed", folder / "own")
    return context


@pytest.mark.slow
def test_wheels_are_resolved_for_the_board_and_packcall_is_never_asked_for(tmp_path, monkeypatch):
    """The index is a company's, whose certificate only REQUESTS_CA_BUNDLE names."""
    index, asked, told = tmp_path / "index", [], []
    index.mkdir()
    requires = [
        "packcall",
        "arm; platform_machine == 'aarch64' and python_full_version == '3.9.2'",
        "absent; python_full_version != '3.9.2'",
    ]
    plugin = write_wheel(index / "plugin", "plugin", {"big": "0" * 2_000_000}, requires=requires)
    fits = write_wheel(index / "arm", "arm", tag="cp39-cp39-manylinux2014_aarch64")
    write_wheel(index / "arm", "arm", version="2", tag="cp39-cp39-manylinux_2_34_aarch64")
    ours = write_wheel(tmp_path / "our wheels", "packcall")

    class Index(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            asked.append(self.path)

    handler = functools.partial(Index, directory=index)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.socket = company_tls(tmp_path).wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        for name in [name for name in os.environ if name.startswith("PIP_")]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
        monkeypatch.setenv("PIP_NO_CACHE_DIR", "1")
        monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(tmp_path / "authority.pem"))
        monkeypatch.setenv("PIP_INDEX_URL", f"https://127.0.0.1:{server.server_port}")
        try:
            wheels = download(
                BULLSEYE, ["plugin"], Supply(ours, None, told.append), tmp_path / "got"
            )
            shutil.copytree(plugin.parent, ours.parent, dirs_exist_ok=True)
            shutil.copy(fits, ours.parent)
            (scratch := tmp_path / "scratch").mkdir()
            requests = len(asked)
            assert len(download(BULLSEYE, ["plugin"], Supply(ours, ours.parent), scratch)) == 2
            assert len(asked) == requests  # The folder had them all.
        finally:
            server.shutdown()
    assert [wheel.name for wheel in wheels] == [fits.name, plugin.name]
    assert {path.split("/")[1] for path in asked} == {"plugin", "arm"}
    assert told == [f"Downloading {plugin.name} (2.0 MB)"]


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
    monkeypatch.setattr(_pip, "settings", lambda: {"no-index": "1"})
    folder = tmp_path / "wheels"
    for name, version in ("packcall", "1"), ("numpy", "1"), ("tflite_runtime", "2.13.0"):
        write_wheel(folder, name, version=version)
    library = {"tvm/lib/libtvm_runtime.so": ""}
    tvm = functools.partial(write_wheel, folder, "apache_tvm", library, python=">=3.10")
    old = tvm(version="0.27", requires=["apache-tvm-ffi<3", "unsent"])
    tvm(version="0.28", requires=["apache-tvm-ffi", "apache-tvm-ffi>1; extra == 'new'"])
    for version in "123":
        write_wheel(folder, "apache_tvm_ffi", {"tvm_ffi/lib/libtvm_ffi.so": ""}, version=version)
    choices = Choices("python3", [each.format(old=old.as_uri()) for each in extra])
    choice = choose(Survey(BULLSEYE, "/packcall"), [BULLSEYE], choices)
    wheels, _ = gather(choice, Supply(source_at(folder, BULLSEYE).path, folder), tmp_path / "new")
    assert choice.board.python_version == (3, 9, 2)
    names = [each.name.partition("-py3")[0] for each in wheels]
    assert [name for name in names if "tvm" in name] == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("extra", "expected"),
    [(["onnx"], "1.32"), (["onnx @ {old}"], "1.23"), (["onnx", "onnxruntime"], "1.23")],
)
def test_a_board_with_python_3_10_gets_one_onnx_runtime_and_the_newest_that_it_can(
    tmp_path, monkeypatch, extra, expected
):
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(index := tmp_path / "index"))
    onnx = functools.partial(
        write_wheel, index, "onnxruntime", {"onnxruntime/capi/libonnxruntime.so": ""}
    )
    old = onnx(version="1.23", tag="cp310-cp310-manylinux_2_28_aarch64")
    onnx(version="1.32", tag="cp311-cp311-manylinux_2_28_aarch64")
    write_wheel(index, "ai_edge_litert")
    board = replace(BOOKWORM, python_version=(3, 10, 12))
    choices = Choices("", [each.format(old=old.as_uri()) for each in extra])
    choice = choose(Survey(board, "/packcall"), [board], choices)
    wheels, _ = gather(choice, Supply(write_wheel(tmp_path, "packcall")), tmp_path / "new")
    assert [x.name.split("-")[1] for x in wheels if x.name.startswith("onnx")] == [expected]


@pytest.mark.slow
def test_a_channels_name_is_looked_up_with_what_pip_installs(tmp_path, monkeypatch):
    """The stand-in for py-rattler says that every channel is in this test's folder."""
    code = (
        f"class Channel:\n def __init__(self, name): self.base_url = '{tmp_path.as_uri()}/' + name"
    )
    write_wheel(tmp_path / "index", "py_rattler", {"rattler.py": code})
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path / "index"))
    (tmp_path / "ours").mkdir()
    (tmp_path / "ours/file").write_text("found")
    digest = hashlib.sha256(b"found").hexdigest()
    for channel in "ours", str(tmp_path / "ours"):
        assert _Channel(channel).download("file", digest) == b"found"
