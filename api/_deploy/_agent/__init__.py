"""What runs on the board. It is sent as source, so it imports only itself and the standard library.

Under ~/.local/share/packcall:

    releases/NAME/   A virtual environment. It never changes once it has its fingerprint file.
    current          A link to a release. It moves last, in one rename.
    previous         Where `current` pointed before. Sessions may still be running from there.
    pythons/NAME/    A Python that a deploy brought. It stays for as long as a release uses it.
    choices.json     The --python and --with of the last deploy that succeeded.
    credentials/     Files named after their content, so a new one never replaces one in use.
    lock             Held by whoever is changing any of these.

The unit names its release and its credentials in full. So putting its old text back undoes all.
"""

from __future__ import annotations

import fcntl
import json
import os
import signal
import subprocess
import zipfile
from pathlib import Path
from typing import Any

from packcall._deploy._agent._board import Failure, tell, within, write
from packcall._deploy._agent._releases import (
    find,
    install,
    link_command,
    linked,
    make_current,
    prune,
    skip,
)
from packcall._deploy._agent._service import Service

_LOCK_SECS = 900
_DOCTOR_SECS = 300


def main(request: dict[str, Any]) -> None:
    """Carry out one request from the laptop, from taking the lock to running doctor."""
    os.umask(os.umask(0) | 0o022)
    root = Path.home() / request["folder"]
    try:
        tell(result=_plan(root, request) if request["dry_run"] else _apply(root, request))
    except (Failure, OSError, ValueError, zipfile.BadZipFile) as error:
        current = linked(root, "current")
        tell(failure=str(error), current=current and current.name)


def _plan(root: Path, request: dict[str, Any]) -> dict[str, Any]:
    release = None if request["force"] else find(root, request)
    action = _action(root, release)
    release = release or root / "releases" / "NEW"
    service = Service(root, request).plan(release)
    return {"action": action, "release": str(release), "service": service}


def _apply(root: Path, request: dict[str, Any]) -> dict[str, Any]:
    """A result with a `need` asks for the same request again, with that added."""
    root.mkdir(parents=True, exist_ok=True)
    with open(root / "lock", "w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            tell(step="Waiting for another deploy to this board")
            with within(_LOCK_SECS, f"another deploy has held {lock.name} for {_LOCK_SECS} s"):
                fcntl.flock(lock, fcntl.LOCK_EX)

        service = Service(root, request)
        release = None if request["force"] else find(root, request)
        action = _action(root, release)
        if service.needs_password(release):
            skip(request["wheels"])
            return {"need": "password"}
        if release:
            skip(request["wheels"])
        elif not request["wheels"]:
            return {"need": "wheels"}
        try:
            prune(root, service.units())
            release = release or install(root, request)
            for stop in signal.SIGHUP, signal.SIGINT, signal.SIGTERM:  # From here, see it through.
                signal.signal(stop, lambda *_: None)
            outcome = service.move_to(release)
            make_current(root, release)
            write(root / "choices.json", json.dumps(request["choices"]))
        finally:
            prune(root, service.units())
            service.prune_credentials()

        command = link_command(root)
        tell(step="Running doctor")
        doctor = _doctor(release, service.settings or {})
        if outcome and outcome["action"] != "manual":
            outcome |= service.registration(release)
    paths = {"release": str(release), "command": str(command)}
    return {"action": action, **paths, "service": outcome, "doctor": doctor}


def _action(root: Path, found: Path | None) -> str:
    return "install" if not found else "keep" if found == linked(root, "current") else "switch"


def _doctor(release: Path, settings: dict[str, Any]) -> dict[str, Any]:
    secret = {"PACKCALL_CREDENTIALS": settings["credentials"]} if "credentials" in settings else {}
    try:
        done = subprocess.run(
            [str(release / "bin" / "packcall"), "doctor", "--json"],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            env=os.environ | secret,
            timeout=_DOCTOR_SECS,
        )
    except subprocess.TimeoutExpired:
        return {"ok": False, "output": "", "errors": f"doctor did not finish in {_DOCTOR_SECS} s"}
    return {"ok": done.returncode == 0, "output": done.stdout, "errors": done.stderr}
