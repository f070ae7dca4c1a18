"""Running pip and uv, and pip's configuration, which every download of a deploy follows."""

from __future__ import annotations

import ast
import importlib.util
import os
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

from packcall._deploy._connection import DeployError
from packcall.rpc._text import last_lines

QUIETLY = "--disable-pip-version-check", "--no-input", "--progress-bar=off", "--only-binary=:all:"

# These settings of pip are flags of uv too. Those that may hold a password go in its environment.
_AS_FLAGS = "find-links", "trusted-host", "constraint"
_AS_VARIABLES = {
    "index-url": "UV_DEFAULT_INDEX",
    "extra-index-url": "UV_INDEX",
    "proxy": "ALL_PROXY",
    "cert": "SSL_CERT_FILE",
    "client-cert": "SSL_CLIENT_CERT",
}


def run(
    command: list[str],
    complaint: str,
    advice: str,
    on_line: Callable[[str], None] = lambda _: None,
    environment: Mapping[str, str] | None = None,
) -> list[str]:
    """Return a tool's lines, and pass each on as it comes. An error quotes the tool's own."""
    lines = []
    with tempfile.TemporaryFile("w+", errors="replace") as errors:
        with subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=errors,
            errors="replace",
            env={**os.environ, "PYTHONUNBUFFERED": "1", **(environment or {})},
        ) as tool:
            for line in map(str.strip, tool.stdout or ()):
                lines.append(line)
                on_line(line)
        if tool.returncode:
            errors.seek(0)
            raise DeployError(f"{complaint}:\n{last_lines(errors.read())}\n{advice}")
    return lines


def settings() -> dict[str, str]:
    """Return pip's configuration. Its HTTP library puts two variables before its certificates."""
    listed = subprocess.run([*pip(), "config", "list"], capture_output=True, text=True).stdout
    found = dict(line.partition("=")[::2] for line in listed.splitlines())
    chosen = {
        name.removeprefix(section): ast.literal_eval(value)
        for section in ("global.", "download.", ":env:.")  # A later one overrides.
        for name, value in found.items()
        if name.startswith(section)
    }
    bundle = os.environ.get("REQUESTS_CA_BUNDLE") or os.environ.get("CURL_CA_BUNDLE")
    return {**chosen, "cert": bundle} if bundle else chosen


def settings_for_uv() -> tuple[list[str], dict[str, str]]:
    """Return pip's configuration as uv's flags and environment. pip trusts the system's roots."""
    pips = settings()
    flags = [f"--{name}={x}" for name in _AS_FLAGS for x in pips.get(name, "").split()]
    if pips.get("no-index", "").lower() in ("1", "true", "yes", "on"):
        flags.append("--no-index")
    given = {variable: " ".join(pips.get(x, "").split()) for x, variable in _AS_VARIABLES.items()}
    given |= {"UV_SYSTEM_CERTS": "1", "UV_NATIVE_TLS": "1"}  # The second is its older name.
    return flags, {name: value for name, value in given.items() if value}


def module(name: str) -> list[str]:
    """Return the command for a package. `python -m` would look in the current folder first."""
    spec = importlib.util.find_spec(name)
    if not (spec and spec.origin):
        raise DeployError(f"gathering wheels needs {name}. Install it for {sys.executable}.")
    return [sys.executable, os.path.dirname(spec.origin)]


def pip() -> list[str]:
    """Return pip's command. An environment from uv or pipx has none, but Python has its wheel."""
    if not importlib.util.find_spec("pip"):
        bundled = Path(sysconfig.get_path("stdlib"), "ensurepip", "_bundled")
        for folder in sysconfig.get_config_var("WHEEL_PKG_DIR"), bundled:
            if folder and (wheels := sorted(Path(folder).glob("pip-*.whl"))):
                return [sys.executable, str(wheels[-1] / "pip")]
    return module("pip")
