"""What the tests' servers import. Each function is the global "board.NAME"."""

import builtins
import contextlib
import ctypes
import json
import os
import resource
import subprocess
import sys
import tempfile
import threading
import weakref

import packcall

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

_meeting = {}
_tracked = weakref.WeakSet()


def register(function):
    return packcall.register_func(f"board.{function.__name__}", function)


register(os.getpid)
register(os.getcwd)
register(os.system)
register(threading.get_native_id)
register(threading.active_count)


@register
def echo(value):
    return value


@register
def unregister(name):
    packcall.remove_global_func(name)


@register
def ignore(*_):
    pass


@register
def apply(function, *args):
    return function(*args)


@register
def attempt(function):
    with contextlib.suppress(Exception):
        function()


@register
def sleep(seconds):
    threading.Event().wait(seconds)


@register
def meet(parties):
    """Return once this many calls are in progress together."""
    _meeting.setdefault(parties, threading.Barrier(parties)).wait(20)


@register
def hang(started=lambda: None):
    """Stay in native code for good, holding the GIL, so that no other thread can run."""
    started()
    while True:
        ctypes.PyDLL(None).pause()


@register
def crash(how, last_words=""):
    print(last_words, file=sys.stderr)
    if how == "segfault":
        ctypes.string_at(0)
    if how == "abort":
        os.abort()
    if how == "exit":
        os._exit(3)
    os.kill(os.getpid(), how)


@register
def throw(kind, *args):
    raise getattr(builtins, kind)(*args)


@register
def throw_own():
    class Homemade(Exception):
        pass

    raise Homemade("mine")


register(json.loads)


@register
def litter():
    """Leave a temporary file, a child, and a daemon in a session of its own. Return their pids."""
    os.close(tempfile.mkstemp()[0])
    child = subprocess.Popen(["sleep", "600"])
    daemon = subprocess.check_output(
        ["sh", "-c", "sleep 600 >/dev/null & echo $!"], start_new_session=True
    )
    return [os.getpid(), child.pid, int(daemon)]


class Tracked:
    def __init__(self):
        _tracked.add(self)


@register
def track():
    return Tracked()


@register
def between_tracked(value):
    return [Tracked(), value, Tracked()]


@register
def tracked():
    return len(_tracked)
