"""A stand-in for libedgetpu, which is steered through the files beside it. See stand_in.c."""

import functools
import os
import subprocess
import tempfile
from pathlib import Path

from modelgen._builder import Builder
from packcall.runtime._targets import _lock
from packcall.runtime._targets._devices import Tpu
from support.native import compiler_for

_SOURCE = Path(__file__).with_name("stand_in.c")


@functools.cache
def _compiled(*flags):
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "library.so")
        command = [*compiler_for(_SOURCE), "-shared", "-fPIC", *flags, _SOURCE, "-o", output]
        subprocess.run([*command, "-ldl"], check=True)
        return output.read_bytes()


class StandIn:
    """A library in a new folder. New processes find it as the real one, given `environment`."""

    def __init__(self, folder, *flags, name="libedgetpu.so.1"):
        self.folder = Path(folder)
        self.folder.mkdir()
        self.path = self.folder / name
        self.path.write_bytes(_compiled(*flags))
        search = os.pathsep.join(filter(None, [str(folder), os.environ.get("LD_LIBRARY_PATH")]))
        self.environment = {"LD_LIBRARY_PATH": search, "XDG_CACHE_HOME": f"{folder}/cache"}
        self._plugged = set()
        self.plug("2-1")
        self.fail("")
        (self.folder / "events").touch()

    def plug(self, *names):
        """Replace the devices. "apex_0" is on PCIe, and any other name is a USB port's."""
        kinds = ["pci" if name.startswith("apex") else "usb" for name in names]
        tpus = [Tpu("", kind, f"{self.folder}/{name}") for kind, name in zip(kinds, names)]
        self._plugged.update(tpus)
        (self.folder / "devices").write_text("".join(f"{t.kind} {t.path}\n" for t in tpus))

    def fail(self, fault):
        """One of open, old, type, newer, garbled, idle, segfault, hang and usb; or "" for none.

        A device's name makes only that one fail to open.
        """
        (self.folder / "fault").write_text(fault)

    def events(self, *, here):
        """What the library did in this process, or else in all others."""
        lines = (line.split(" ", 1) for line in (self.folder / "events").read_text().splitlines())
        return [event.strip() for pid, event in lines if (int(pid) == os.getpid()) == here]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for tpu in self._plugged:
            _lock.lock_file(tpu).unlink(missing_ok=True)


def compiled_model(options=b""):
    """float(x + 1), for uint8 [1, 4]. The addition is the TPU's, and the cast the CPU's."""
    model = Builder()
    graph = model.graph()
    middle = graph.tensor((1, 4), "uint8")
    graph.custom_op("edgetpu-custom-op", [graph.input("x", (1, 4), "uint8")], [middle], options)
    graph.op("CAST", [middle], [graph.output("y", (1, 4))])
    return model.build()


def plain_model(last="NEG"):
    """-abs(x), for float32 [1, 4]. The stand-in for another delegate takes NEG."""
    model = Builder()
    graph = model.graph()
    middle = graph.tensor((1, 4))
    graph.op("ABS", [graph.input("x", (1, 4))], [middle])
    graph.op(last, [middle], [graph.output("y", (1, 4))])
    return model.build()
