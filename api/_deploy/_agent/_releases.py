"""Releases, side by side, and the links that choose among them."""

from __future__ import annotations

import compileall
import contextlib
import hashlib
import os
import shlex
import shutil
import sys
import tempfile
import venv
import zipfile
from pathlib import Path
from typing import IO, Any

from packcall._deploy._agent._board import SYSTEM, Failure, run, tell, within

_FINGERPRINT = "fingerprint"
_SILENCE_SECS = 120
_WORTH_TELLING = 5 << 20
_TRIAL = """
import importlib, sys
sys.tracebacklimit = 0
import packcall.cli
modules, formats = map(str.split, sys.argv[1:])
for module in modules:
    importlib.import_module(module)
for name in formats:
    import packcall.runtime
    packcall.get_global_func(f"packcall.{name}.open_runtime")()
from packcall import rpc
rpc.local_session().close()
"""


def linked(root: Path, name: str) -> Path | None:
    link = root / name
    return root / os.readlink(link) if link.is_symlink() else None


def find(root: Path, request: dict[str, Any]) -> Path | None:
    """A release that was made from the same things, and still works."""
    for release in filter(None, (linked(root, "current"), linked(root, "previous"))):
        with contextlib.suppress(OSError, Failure):
            if (release / _FINGERPRINT).read_text() == request["fingerprint"]:
                _try_out(release, request, "-IB")
                return release
    return None


def install(root: Path, request: dict[str, Any]) -> Path:
    """Make a release from the wheels on standard input. Nothing is left of one that fails."""
    (root / "releases").mkdir(exist_ok=True)
    version = request["wheels"][0]["name"].split("-")[1]
    release = Path(tempfile.mkdtemp(prefix=f"{version}-", dir=root / "releases"))
    try:
        venv.create(release, symlinks=True)  # Without pip, which Debian packages apart.
        (site,) = release.glob("lib/*/site-packages")
        for wheel in request["wheels"]:
            if wheel["size"] > _WORTH_TELLING:
                tell(step=f"Sending {wheel['name']} ({wheel['size'] / 2**20:.1f} MiB)")
            with tempfile.TemporaryFile(dir=release) as file:  # /tmp may be a small RAM disk.
                _receive(wheel, file)
                _unpack(file, site)
        for path in map(Path, request["borrowed"]):
            if not (site / path.name).exists():
                (site / path.name).symlink_to(path)
        compileall.compile_dir(site / "packcall", quiet=2)  # The service cannot write here.
        _write_launcher(release, request)

        tell(step="Trying the new release")
        _try_out(release, request, "-I")
        with contextlib.suppress(Failure):  # Boards lose power. No link may outrun these files.
            run("sync", "-f", release)
        (release / _FINGERPRINT).write_text(request["fingerprint"])
    except BaseException:
        shutil.rmtree(release, ignore_errors=True)
        raise
    return release


def _write_launcher(release: Path, request: dict[str, Any]) -> None:
    lines = [f"#!{request['shell']}"]
    for name, value in request["environment"].items():
        lines.append(f'[ "${name}" ] || export {name}={shlex.quote(value)}')
    start = "from packcall.cli import main; main(prog_name='packcall')"
    lines.append(f'exec {shlex.join([str(release / "bin" / "python"), "-I", "-c", start])} "$@"\n')
    (release / "bin" / "packcall").write_bytes(os.fsencode("\n".join(lines)))
    (release / "bin" / "packcall").chmod(0o755)


def link_command(root: Path) -> Path:
    """Put `packcall` where a login looks for it, and return it. Another of that name is left."""
    command, shared = root / "current/bin/packcall", SYSTEM / "usr/local/bin"
    folders = [shared] if str(shared) in os.get_exec_path() else []
    for link in (folder / "packcall" for folder in (*folders, Path.home() / ".local/bin")):
        with contextlib.suppress(OSError):
            if not os.path.lexists(link):
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(command)
            if os.readlink(link) == str(command):
                return link
    return command


def skip(wheels: list[dict[str, Any]]) -> None:
    """Read wheels that are not needed after all, so that the laptop can finish sending them."""
    with open(os.devnull, "wb") as nowhere:
        for wheel in wheels:
            _receive(wheel, nowhere)


def make_current(root: Path, release: Path) -> None:
    old = linked(root, "current")
    if old == release:
        return
    for name, target in ("previous", old), ("current", release):
        if target:
            (root / "link.new").unlink(missing_ok=True)
            (root / "link.new").symlink_to(Path("releases", target.name))
            os.replace(root / "link.new", root / name)


def prune(root: Path, units: str) -> None:
    """Remove the releases and Pythons that nothing names or runs, half-made ones among them."""
    kept = linked(root, "current"), linked(root, "previous")
    named = units + _programs()
    for release in root.glob("releases/*"):
        if release not in kept and release.name not in named:
            shutil.rmtree(release, ignore_errors=True)
    for venv_file in root.glob("releases/*/pyvenv.cfg"):
        named += os.fsdecode(venv_file.read_bytes())
    for python in root.glob("pythons/*"):
        unpacker = python.name.partition("new.")[2]  # This is the id of a process, if any.
        if not (Path("/proc", unpacker).exists() if unpacker else python.name in named):
            shutil.rmtree(python, ignore_errors=True)


def _programs() -> str:
    """What is running. A server that was started by hand needs its release for each new worker."""
    programs = []
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            programs.append(os.fsdecode((process / "cmdline").read_bytes()))
    return "\n".join(programs)


def _try_out(release: Path, request: dict[str, Any], flags: str) -> None:
    needs = " ".join(request["modules"]), " ".join(request["formats"])
    quiet = {"PYTHONDONTWRITEBYTECODE": "1"} if "B" in flags else {}  # For its worker.
    try:
        run(release / "bin" / "python", flags, "-c", _TRIAL, *needs, env=os.environ | quiet)
    except Failure as failure:
        raise Failure(f"the new release does not work:\n{failure}") from None


def _receive(wheel: dict[str, Any], file: IO[bytes]) -> None:
    digest, left = hashlib.sha256(), wheel["size"]
    while left:
        with within(_SILENCE_SECS, f"nothing came for {_SILENCE_SECS} s"):
            chunk = sys.stdin.buffer.read(min(left, 1 << 16))
        if not chunk:
            break
        digest.update(chunk)
        file.write(chunk)
        left -= len(chunk)
    if digest.hexdigest() != wheel["sha256"]:
        raise Failure(f"{wheel['name']} did not arrive whole")


def _unpack(file: IO[bytes], site: Path) -> None:
    """Install a wheel's libraries. pip would need distutils on Python 3.9, which Debian omits."""
    with zipfile.ZipFile(file) as archive:
        for member in archive.infolist():
            top, _, rest = member.filename.partition("/")
            if top.endswith(".data"):
                scheme, _, member.filename = rest.partition("/")
                if scheme not in ("purelib", "platlib") or not member.filename:
                    continue
            path = archive.extract(member, site)  # Which keeps it inside `site`.
            if member.external_attr >> 16 & 0o100:
                os.chmod(path, 0o755)
