"""A CPython to bring to a board: conda-forge's, or one from an archive that the user has.

Either is a .tar.gz with one folder, `python`, that runs from wherever it is unpacked.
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
import sys
import tarfile
import urllib.request
import zipfile
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from packcall._deploy._connection import Connection, DeployError
from packcall._deploy._survey import dotted
from packcall.rpc._client._ssh import INSTALL_DIR
from packcall.runtime._atomic import replacing
from packcall.runtime._pairings import numbers
from packcall.runtime._system import user_cache

_LOCK = Path(__file__).with_name("pythons.txt")
_CONDA_FORGE = "https://conda.anaconda.org/conda-forge"
_SILENCE_SECS = 60
_KEPT = re.compile(r"bin/python3[.0-9]*$|lib/[^/]+\.so|lib/python3\.\d+/|include/.*/patchlevel\.h")
_DROPPED = re.compile(
    r"/(__pycache__|config-[^/]+|ensurepip|idlelib|test|tkinter)/|^lib/lib(python|\w+san|atomic)"
)
_ELF_MACHINES = {b"\xb7\0": "aarch64", b"\x3e\0": "x86_64"}  # These are values of e_machine.
# The Python moves itself into place. So one that is there is whole, and runs on this board.
_SETTLE = "import os, sys; os.sync(); os.path.isdir(sys.argv[2]) or os.rename(*sys.argv[1:])"
_UNPACK = (
    'umask 022 && mkdir -p "$HOME"/{folder}/pythons && cd "$HOME"/{folder}/pythons && '
    "mkdir -p new.$$ && trap 'rm -rf new.$$' EXIT && gzip -dc | tar -xof - -C new.$$ && "
    "{{ {name}/bin/python3 -IBc 'import ssl, venv' 2> /dev/null || rm -rf {name}; }} && "
    "new.$$/python/bin/python3 -IB -c {settle} new.$$/python {name}"
)


class Portable(NamedTuple):
    machine: str
    version: tuple[int, ...]
    digest: str
    file: Path | None = None  # This is the user's archive.
    packages: tuple[tuple[str, str], ...] = ()  # Otherwise, these are conda-forge's, with hashes.

    @property
    def name(self) -> str:
        """Its folder on the board has this name."""
        return f"cpython-{dotted(self.version)}-{self.machine}-{self.digest[:8]}"

    @property
    def archive(self) -> Path:
        return self.file or Path(user_cache("pythons", f"{self.name}.tar.gz"))


def is_archive(python: str) -> bool:
    return python.endswith((".tar.gz", ".tgz"))


def from_conda_forge(machine: str, minor: int) -> Portable:
    lines = _LOCK.read_text().splitlines()
    rows = [line.split() for line in lines if line.startswith(f"{machine} 3.{minor}.")]
    packages = tuple((file, digest) for _, _, file, digest in rows)
    recipe = repr((packages, _KEPT.pattern, _DROPPED.pattern)).encode()
    return Portable(
        machine, numbers(rows[0][1]), hashlib.sha256(recipe).hexdigest(), None, packages
    )


def from_file(path: Path) -> Portable:
    """Learn what an archive holds without running it, as it is for another machine."""
    content, machine, version = path.read_bytes(), None, None
    damaged = contextlib.suppress(tarfile.TarError, EOFError, OSError, zlib.error)
    with damaged, tarfile.open(fileobj=io.BytesIO(content), mode="r:gz") as archive:
        for member in filter(tarfile.TarInfo.isfile, archive):
            if re.fullmatch(r"python/bin/python3\.\d+", member.name):
                machine = _ELF_MACHINES.get(_content(archive, member)[18:20], "another machine")
            elif re.fullmatch(r"python/include/python3\.\d+/patchlevel\.h", member.name):
                version = re.search(rb'PY_VERSION\s+"(\d+\.\d+\.\d+)', _content(archive, member))
        if machine and version:
            digest = hashlib.sha256(content).hexdigest()
            return Portable(machine, numbers(version[1].decode()), digest, path)
    raise DeployError(
        f"{path} is damaged, or has no CPython in a folder named python. Give a file from "
        f"{user_cache('pythons')}, or an install_only one from python-build-standalone."
    )


def fetch(python: Portable) -> None:
    """Make the archive, from the parts of conda-forge's packages that a board needs."""
    channel = os.environ.get("PACKCALL_CONDA_CHANNEL") or _CONDA_FORGE
    if "://" not in channel:
        channel = Path(channel).expanduser().absolute().as_uri()
    with ThreadPoolExecutor(4) as pool:
        packages = list(pool.map(lambda each: _download(channel, *each), python.packages))
    python.archive.parent.mkdir(parents=True, exist_ok=True)
    with (
        replacing(python.archive) as draft,
        tarfile.open(draft, "w:gz", compresslevel=3) as archive,
    ):
        for package in packages:
            _copy_needed_files(package, archive)


def _copy_needed_files(package: bytes, archive: tarfile.TarFile) -> None:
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
                if _KEPT.match(member.name) and not _DROPPED.search(member.name):
                    content = files.extractfile(member) if member.isfile() else None
                    member.name, member.pax_headers = f"python/{member.name}", {}
                    member.mtime = 0  # A board with no clock would complain of the future.
                    archive.addfile(member, content)


def bring(connection: Connection, python: Portable, on_step: Callable[[str], None]) -> None:
    """Put a Python on the board, after downloading it if this machine does not have it yet."""
    if not python.archive.exists():
        on_step(f"Downloading Python {dotted(python.version)} from conda-forge")
        fetch(python)
    on_step(f"Sending {python.archive} ({python.archive.stat().st_size / 2**20:.1f} MiB)")
    script = _UNPACK.format(folder=INSTALL_DIR, settle=shlex.quote(_SETTLE), name=python.name)
    try:
        list(connection.lines(script, "", [python.archive]))
    except DeployError as error:
        raise DeployError(
            f"{error}\nThat was while unpacking and trying {python.archive}. The board needs tar, "
            "gzip and 150 MB. If the file is damaged, delete it."
        ) from None


def _download(channel: str, file: str, digest: str) -> bytes:
    try:
        with urllib.request.urlopen(
            f"{channel.rstrip('/')}/{file}", timeout=_SILENCE_SECS
        ) as response:
            content: bytes = response.read()
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise DeployError(
            f"the board needs a Python, and {file} could not be had from conda-forge: {error}\n"
            "If this machine is offline, name a Python's .tar.gz with --python."
        ) from None
    if hashlib.sha256(content).hexdigest() != digest:
        raise DeployError(f"{file} from conda-forge has the wrong SHA-256, so it was not used.")
    return content


def _content(archive: tarfile.TarFile, member: tarfile.TarInfo) -> bytes:
    file = archive.extractfile(member)
    assert file
    return file.read()
