"""Tiny wheels, among them a made-up packcall that does just what a deploy asks of one."""

import zipfile

_CLI = """
import json, os, socket, sys
def main(prog_name):
    if sys.argv[1] == "--version":
        print("packcall", VERSION)
    elif sys.argv[1] == "doctor":
        found = [{"status": "ok", "summary": "Examined."}]
        print(json.dumps({"board": "b", "target": "cpu", "healthy": HEALTHY, "findings": found}))
        sys.exit(not HEALTHY)
    else:
        exec(BEFORE_SERVING)
        port = next(int(word[7:]) for word in sys.argv if word.startswith("--port="))
        server = socket.create_server(("127.0.0.1", port))
        while True:
            with server.accept()[0] as sock:
                facts = {"version": VERSION, "argv": sys.argv[1:], "pid": os.getpid()}
                sock.sendall(json.dumps(facts).encode())
"""
_RPC = """
import io, types
def connect_tracker(host, port, credentials):
    if port != 1:
        raise RPCError("cannot reach the tracker")
    boards = [types.SimpleNamespace(key=Any(), name=Any())]
    return types.SimpleNamespace(summary=lambda: types.SimpleNamespace(boards=boards))
class Any:
    __eq__ = startswith = lambda *_: True
class RPCError(Exception): pass
local_session = connect = lambda *args, **options: io.StringIO()
class BoardBusyError(Exception): pass
"""
_RUNTIME = """
import packcall, pathlib
def get_global_func(name):
    library = pathlib.Path(packcall.__file__).parents[1] / "tvm/lib/libtvm_runtime.so"
    return lambda: exec(library.read_text())
packcall.get_global_func = get_global_func
"""


def write_wheel(folder, name, files=(), *, version="1", tag="py3-none-any", requires=(), python=""):
    folder.mkdir(exist_ok=True)
    path, info = folder / f"{name}-{version}-{tag}.whl", f"{name}-{version}.dist-info"
    metadata = [f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"]
    metadata += [f"Requires-Dist: {each}\n" for each in requires]
    metadata += [f"Requires-Python: {python}\n"] * bool(python)
    files = {
        **dict(files),
        f"{info}/METADATA": "".join(metadata),
        f"{info}/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n",
        f"{info}/RECORD": "",
    }
    with zipfile.ZipFile(path, "w") as archive:
        for member, text in files.items():
            archive.writestr(zipfile.ZipInfo(member), text)
    return path


def write_packcall(folder, version, *, on_import="", before_serving="", healthy=True):
    constants = f"VERSION, HEALTHY, BEFORE_SERVING = {(version, healthy, before_serving)!r}"
    files = {
        "packcall/__init__.py": on_import,
        "packcall/runtime.py": _RUNTIME,
        "packcall/cli.py": constants + _CLI,
        f"packcall-{version}.data/purelib/packcall/rpc.py": _RPC,
    }
    return write_wheel(folder, "packcall", files, version=version)
