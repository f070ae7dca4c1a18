"""A CPython to bring to a board: conda-forge's, or one from an archive that the user has.

Either is a .tar.gz with one folder, `python`, that runs from wherever it is unpacked.

For Android, for musl and for an old glibc, it also has a glibc, in `python/glibc`. Its command is
then a script that starts the real program through that glibc's loader. LD_LIBRARY_PATH is not set,
as the system's own programs would inherit it. The system's libraries, such as libedgetpu and a
GPU's driver, are still found if they were built for glibc.
"""

from __future__ import annotations

import contextlib
import fnmatch
import hashlib
import http.client
import io
import os
import re
import shlex
import ssl
import sys
import tarfile
import tempfile
import urllib.request
import zipfile
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from packcall._deploy import _pip
from packcall._deploy._connection import Connection, DeployError
from packcall._deploy._survey import ANDROID, Board, dotted
from packcall.rpc._client._ssh import INSTALL_DIR
from packcall.runtime._atomic import replacing
from packcall.runtime._pairings import numbers
from packcall.runtime._system import user_cache

GLIBC = 2, 34  # This is the one that deploy brings. No runtime needs a later one.

_LOCK = Path(__file__).with_name("pythons.txt")
_SILENCE_SECS = 60
_IF_OFFLINE = "If this machine is offline, name a Python's .tar.gz with --python."
_ASK_RATTLER = (
    "import sys; sys.path.insert(0, sys.argv[1]); import rattler; "
    "print(rattler.Channel(sys.argv[2]).base_url)"
)
_KEPT = re.compile(r"bin/python3[.0-9]*$|lib/[^/]+\.so|lib/python3\.\d+/|include/.*/patchlevel\.h")
_DROPPED = re.compile(
    r"/(__pycache__|config-[^/]+|ensurepip|idlelib|test|tkinter)/|^lib/lib(python|\w+san|atomic)"
)
_GLIBC_FILE = re.compile(
    r".*/sysroot/lib64/(ld-linux.*|lib(c|m|mvec|dl|pthread|rt|util|resolv|anl)\.so\.\d)"
)
_PROGRAM = re.compile(r"bin/python3\.\d+")
# A virtual environment is found by the name that Python was started under, so that is passed on.
_STARTER = b"""#!/bin/sh
python=$(readlink -f "$0"); top=${python%/bin/*}
exec "$top"/glibc/ld-linux* --library-path "$top/glibc:$top/lib" --argv0 "$0" "$python.elf" "$@"
"""
_ELF_MACHINES = {b"\xb7\0": "aarch64", b"\x3e\0": "x86_64"}  # These are values of e_machine.
# The Python moves itself into place. So one that is there is whole, and runs on this board.
_SETTLE = "import os, sys; os.sync(); os.path.isdir(sys.argv[2]) or os.rename(*sys.argv[1:])"
_UNPACK = (
    'umask 022 && mkdir -p "$HOME"/{folder}/pythons && cd "$HOME"/{folder}/pythons && '
    "mkdir -p new.$$ && trap 'rm -rf new.$$' EXIT && zcat | tar -xof - -C new.$$ && "
    "{adapt}"
    "{{ {name}/bin/python3 -IBc 'import ssl, venv' 2> /dev/null || rm -rf {name}; }} && "
    "new.$$/python/bin/python3 -IB -c {settle} new.$$/python {name}"
)


class Portable(NamedTuple):
    machine: str
    version: tuple[int, ...]
    digest: str
    file: Path | None = None  # This is the user's archive.
    packages: tuple[tuple[str, str], ...] = ()  # Otherwise, these are conda-forge's, with hashes.
    has_glibc: bool = False

    @property
    def name(self) -> str:
        """Its folder on the board has this name."""
        return f"cpython-{dotted(self.version)}-{self.machine}-{self.digest[:8]}"

    @property
    def archive(self) -> Path:
        return self.file or Path(user_cache("pythons", f"{self.name}.tar.gz"))


def is_archive(python: str) -> bool:
    return python.endswith((".tar.gz", ".tgz"))


def from_conda_forge(machine: str, minor: int, with_glibc: bool = False) -> Portable:
    starts = f"{machine} 3.{minor}.", *([f"{machine} glibc "] if with_glibc else [])
    rows = [line.split() for line in _LOCK.read_text().splitlines() if line.startswith(starts)]
    packages = tuple((file, digest) for _, _, file, digest in rows)
    for_glibc = (_GLIBC_FILE.pattern, _STARTER) if with_glibc else ()
    recipe = repr((packages, _KEPT.pattern, _DROPPED.pattern, *for_glibc)).encode()
    digest = hashlib.sha256(recipe).hexdigest()
    return Portable(machine, numbers(rows[0][1]), digest, None, packages, with_glibc)


def from_file(path: Path) -> Portable:
    """Learn what an archive holds without running it, as it is for another machine."""
    content, machine, version = path.read_bytes(), None, None
    damaged = contextlib.suppress(tarfile.TarError, EOFError, OSError, zlib.error)
    with damaged, tarfile.open(fileobj=io.BytesIO(content), mode="r:gz") as archive:
        for member in filter(tarfile.TarInfo.isfile, archive):
            if re.fullmatch(r"python/bin/python3\.\d+(\.elf)?", member.name):
                if (program := _content(archive, member)).startswith(b"\x7fELF"):
                    machine = _ELF_MACHINES.get(program[18:20], "another machine")
            elif re.fullmatch(r"python/include/python3\.\d+/patchlevel\.h", member.name):
                version = re.search(rb'PY_VERSION\s+"(\d+\.\d+\.\d+)', _content(archive, member))
        if machine and version:
            digest = hashlib.sha256(content).hexdigest()
            has_glibc = "python/glibc/libc.so.6" in archive.getnames()
            return Portable(machine, numbers(version[1].decode()), digest, path, (), has_glibc)
    raise DeployError(
        f"{path} is damaged, or has no CPython in a folder named python. Give a file from "
        f"{user_cache('pythons')}, or an install_only one from python-build-standalone."
    )


def fetch(python: Portable) -> None:
    """Make the archive, from the parts of conda-forge's packages that a board needs."""
    download = _Channel(os.environ.get("PACKCALL_CONDA_CHANNEL") or "conda-forge").download
    with ThreadPoolExecutor(4) as pool:
        packages = list(pool.map(lambda each: download(*each), python.packages))
    python.archive.parent.mkdir(parents=True, exist_ok=True)
    with (
        replacing(python.archive) as draft,
        tarfile.open(draft, "w:gz", compresslevel=3) as archive,
    ):
        for package in packages:
            _copy_needed_files(package, archive, python.has_glibc)


def _copy_needed_files(package: bytes, archive: tarfile.TarFile, with_glibc: bool) -> None:
    """A .conda package is a zip archive, which has its files in a pkg-*.tar.zst."""
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd

    with zipfile.ZipFile(io.BytesIO(package)) as outer:
        (inner,) = fnmatch.filter(outer.namelist(), "pkg-*.tar.zst")
        with (
            zstd.open(outer.open(inner)) as stream,
            tarfile.open(fileobj=stream, mode="r|") as files,
        ):
            for member in files:
                if glibc_file := _GLIBC_FILE.fullmatch(name := member.name):
                    name = f"glibc/{glibc_file[1]}"
                elif not _KEPT.match(name) or _DROPPED.search(name):
                    continue
                elif with_glibc and member.isfile() and _PROGRAM.fullmatch(name):
                    starter = tarfile.TarInfo(f"python/{name}")
                    starter.size, starter.mode = len(_STARTER), 0o755
                    archive.addfile(starter, io.BytesIO(_STARTER))
                    name += ".elf"
                content = files.extractfile(member) if member.isfile() else None
                member.name, member.pax_headers = f"python/{name}", {}
                member.mode &= 0o755  # Android's tar applies no umask.
                member.mtime = 0  # A board with no clock would complain of the future.
                archive.addfile(member, content)


def bring(
    connection: Connection, board: Board, python: Portable, on_step: Callable[[str], None]
) -> None:
    """Put a Python on the board, after downloading it if this machine does not have it yet."""
    if not python.archive.exists():
        glibc = f" and glibc {dotted(GLIBC)}" if python.has_glibc else ""
        on_step(f"Downloading Python {dotted(python.version)}{glibc} from conda-forge")
        fetch(python)
    on_step(f"Sending {python.archive} ({python.archive.stat().st_size / 2**20:.1f} MiB)")
    starter = f"new.$$/python/bin/python{dotted(python.version[:2])}"
    adapt = f"sed -i 1s,/bin/sh,{board.shell}, {starter} && " if board.system == ANDROID else ""
    settle = shlex.quote(_SETTLE)
    script = _UNPACK.format(folder=INSTALL_DIR, adapt=adapt, settle=settle, name=python.name)
    try:
        list(connection.lines(script, "", [python.archive]))
    except DeployError as error:
        raise DeployError(
            f"{error}\nThat was while unpacking and trying {python.archive}. The board needs tar, "
            "zcat and 150 MB. If the file is damaged, delete it."
        ) from None


class _Channel:
    """A conda channel, by its URL, folder or name. pip's certificates and proxy apply to it."""

    def __init__(self, given: str) -> None:
        if os.path.isdir(folder := os.path.expanduser(given)):
            given = Path(folder).absolute().as_uri()
        self._url = (given if "://" in given else _address_of(given)).rstrip("/")
        pips, trusted = _pip.settings(), ssl.create_default_context()
        if cert := pips.get("cert"):
            trusted.load_verify_locations(cert)
        proxies = dict.fromkeys(("http", "https"), pips["proxy"]) if pips.get("proxy") else None
        handlers = (
            urllib.request.HTTPSHandler(context=trusted),
            urllib.request.ProxyHandler(proxies),
        )
        self._opener = urllib.request.build_opener(*handlers)

    def download(self, file: str, digest: str) -> bytes:
        try:
            with self._opener.open(f"{self._url}/{file}", timeout=_SILENCE_SECS) as response:
                content: bytes = response.read()
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise DeployError(
                f"the board needs a Python, and {file} could not be had from conda-forge: "
                f"{error}\n{_IF_OFFLINE}"
            ) from None
        if hashlib.sha256(content).hexdigest() != digest:
            raise DeployError(f"{file} from conda-forge has the wrong SHA-256, so it was not used.")
        return content


def _address_of(channel: str) -> str:
    """Ask conda's own library where a channel is. It is large, so it is fetched only for this."""
    complaint = f"the board needs a Python, and the channel {channel} could not be looked up"
    with tempfile.TemporaryDirectory() as folder:
        install = "install", *_pip.QUIETLY, "--no-user", "--no-compile", f"--target={folder}"
        _pip.run([*_pip.pip(), *install, "py-rattler>=0.15"], complaint, _IF_OFFLINE)
        command = [sys.executable, "-I", "-c", _ASK_RATTLER, folder, channel]
        return _pip.run(command, complaint, _IF_OFFLINE)[-1]


def _content(archive: tarfile.TarFile, member: tarfile.TarInfo) -> bytes:
    file = archive.extractfile(member)
    assert file
    return file.read()
