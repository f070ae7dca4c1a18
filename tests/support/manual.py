"""The examples on a page of the manual, and a reader who types them in."""

import contextlib
import os
import re
import shlex
import signal
import subprocess
import sys
import textwrap
from pathlib import Path
from typing import NamedTuple

import pytest

from packcall.cli import main
from support.sshd import write_program

_BLOCK = re.compile(r"^ *```(\w*)\n((?s:.*?))^ *```$|(?<=\n\n)((?: {4}.*\n)+)", re.M)
# An indented block that starts with none of these is output, or a diagram.
_PROGRAMS = re.compile(r"(packcall|make|pip|python3?|c\+\+|cmake|export|sudo|git|tools/\w+) ")


class Example(NamedTuple):
    language: str  # An example in "sh" is one command.
    text: str


def commands_in(block):
    lines = re.sub(r"\\\n\s*", "", block).splitlines()
    return list(filter(None, (re.sub(r"(^|\s)#.*", "", line).strip() for line in lines)))


def examples_in(page):
    for language, fenced, indented in _BLOCK.findall(page):
        commands = commands_in(fenced or indented)
        if language not in ("", "sh"):
            yield Example(language, textwrap.dedent(fenced))
        elif language or any(map(_PROGRAMS.match, commands)):
            yield from (Example("sh", command) for command in commands)


def parse(line):
    """Check a `packcall ...` line's options and their values, and run nothing."""
    _, name, *arguments = shlex.split(re.split(r" [&|>]", line)[0])
    command = main.get_command(None, name)
    assert command, line
    with main.context_class(main, **main.context_settings) as parent:  # Click caches its -h.
        command.make_context(name, arguments, parent).close()


class Reader(contextlib.ExitStack):
    """Works in `folder`, with a home folder inside it and every host on loopback.

    `ports` has the real port for 9090 and for 9190, until the page starts a server or a tracker.
    """

    def __init__(self, folder, ports):
        super().__init__()
        self._ports = dict(ports)
        self._patch = self.enter_context(pytest.MonkeyPatch.context())
        self._patch.chdir(folder)
        (home := folder / "home").mkdir()
        self._patch.setenv("HOME", str(home))  # An example may write there, or delete from there.
        for name in "PACKCALL_CREDENTIALS", "XDG_CACHE_HOME":
            self._patch.delenv(name, raising=False)
        self._patch.setenv("PACKCALL_TRACKER", self.localise("lab:9190"))
        self._patch.setenv("PWD", str(folder))
        self._patch.setenv("PATH", str(folder / "bin"), prepend=os.pathsep)
        write_program(
            folder / "bin/packcall", f'exec {shlex.quote(sys.executable)} -m packcall "$@"'
        )

    def type(self, line):
        if line.startswith("export "):
            self._patch.setenv(*os.path.expandvars(line.removeprefix("export ")).split("=", 1))
        elif line.startswith("cd "):
            self._patch.chdir(line.removeprefix("cd "))
        elif serving := re.match("packcall (server|tracker)", line):
            given = re.search(r" --port (\d+)", line)
            port = int(given[1]) if given else {"server": 9090, "tracker": 9190}[serving[1]]
            line = re.sub(r" --port \d+| &$", "", line)
            self._ports[port] = int(self._start(f"{line} --port 0").rpartition(":")[2])
            self._patch.setenv("PACKCALL_TRACKER", self.localise("lab:9190"))
        elif "--watch" in line:
            assert self._start(line)
        elif re.fullmatch(r"packcall [^$*~|&<>;]+", line):  # It needs no shell, so save a start-up.
            with pytest.raises(SystemExit) as stopped:
                main(shlex.split(self.localise(line))[1:], prog_name="packcall")
            assert stopped.value.code == 0, line
        else:
            shell = self._shell(self.localise(line), stderr=subprocess.STDOUT)
            printed = shell.communicate()[0]
            assert shell.returncode == 0, f"{line}\n{printed}"

    def run_python(self, script, python=sys.executable):
        Path("example.py").write_text(self.localise(script))
        self.type(f"{shlex.quote(str(python))} example.py")

    def localise(self, text):
        text = text.replace("--host 0.0.0.0", "--host 127.0.0.1")
        text = re.sub(r"ssh://[\w@.]+", "board:9090", text)
        text = re.sub(r"[\w.]+:(9[01]90)\b", lambda m: f"127.0.0.1:{self._ports[int(m[1])]}", text)
        text = re.sub(
            r'"[\w.]+", (9[01]90)\b', lambda m: f'"127.0.0.1", {self._ports[int(m[1])]}', text
        )
        ours = {f"127.0.0.1:{port}" for port in self._ports.values()}
        elsewhere = set(re.findall(r"[\w.]+:\d{4,5}\b|ssh://\S+", text)) - ours
        assert not elsewhere, f"this example would leave the test's own servers: {text}"
        return text

    def _start(self, line):
        """Leave a command running, and give the first line that it prints."""
        return self._shell(f"exec {self.localise(line)}").stdout.readline()

    def _shell(self, script, **options):
        process = subprocess.Popen(
            ["sh", "-ec", script],
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
            **options,
        )
        self.enter_context(process)
        self.callback(lambda: process.poll() is None and os.killpg(process.pid, signal.SIGTERM))
        return process
