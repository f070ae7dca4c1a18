"""TVM's libraries as a `Format`. Importing this loads core/'s library, but not TVM."""

from __future__ import annotations

import contextlib
import zlib
from collections import Counter

from packcall.ffi import ModelError, get_global_func, load_module
from packcall.ffi._paths import LIB_DIR
from packcall.runtime._model._info import Format, ModelBytes, ModelInfo, Signature
from packcall.runtime._model._metadata import Metadata
from packcall.runtime._model._tensors import infos

load_module(f"{LIB_DIR}/libpackcall_relax.so")

_ELF, _MACH_O = b"\x7fELF", b"\xcf\xfa\xed\xfe"
_GZIP, _GZIP_WINDOW = b"\x1f\x8b", 31
_MAX_UNPACKED = 2**31 - 1


def _is_archive(header: bytes) -> bool:
    """What TVM calls a .tar is compressed too. Its first member is an object."""
    if header.startswith(_GZIP):
        with contextlib.suppress(zlib.error):
            return b".o\0" in zlib.decompressobj(_GZIP_WINDOW).decompress(header[:4096], 100)
    return header[257:262] == b"ustar"


def _unpacked(model: ModelBytes) -> bytes:
    if not model.content.startswith(_GZIP):
        return model.content
    stream = zlib.decompressobj(_GZIP_WINDOW)
    with contextlib.suppress(zlib.error):
        content = stream.decompress(model.content, _MAX_UNPACKED)
        if stream.eof:
            return content
    raise ModelError(f"{model.name} is truncated or damaged, or unpacks to more than 2 GiB.")


def _recognises(header: bytes) -> bool:
    return header.startswith((_ELF, _MACH_O)) or _is_archive(header)


def _inspect(model: ModelBytes) -> ModelInfo:
    file = get_global_func("packcall.tvm.inspect")(_unpacked(model), model.name)
    ways = [(key, Signature(infos(ins), infos(outs))) for key, ins, outs in file["signatures"]]
    built = " and ".join(filter(None, (file["processor"], file["device"])))
    return ModelInfo(
        size=model.size,
        description=f"Relax, compiled by TVM for {built}" if built else "Relax, compiled by TVM",
        inputs=ways[0][1].inputs,
        outputs=ways[0][1].outputs,
        signatures={key: signature for key, signature in ways if key is not None},
        operators=dict(Counter(file["kernels"]).most_common()),
        custom_ops=(),
        stateful=False,
        metadata=(),
    )


def is_whole_model(model: ModelBytes) -> bool:
    """TVM writes kernels alone into the same kinds of file."""
    return _recognises(model.content) and b"relax.VMExecutable" in _unpacked(model)


def check_for_cpu(model: ModelBytes) -> None:
    """Refuse a library that is damaged, or is not for this machine's CPU alone."""
    file = get_global_func("packcall.tvm.inspect")(model.content, model.name)
    if file["device"] or not file["runs_here"]:
        raise ModelError(
            f"{model.name} was built for {file['device'] or file['processor']}, and a TVM client "
            "can use only this board's CPU. For a GPU, run `packcall bench --target gpu`."
        )


def linked_kernels(file: ModelBytes) -> bytes:
    """Link an archive of objects into a shared library. Return any other file as it is."""
    if not _is_archive(file.content):
        return file.content
    from packcall.runtime.tvm._link import link  # A worker seldom has a use for it.

    return link(file.name, _unpacked(file))


def _linked(model: ModelBytes) -> ModelBytes:
    if _is_archive(model.content):
        _inspect(model)  # This refuses an archive of anything but a model.
    return model._replace(content=linked_kernels(model))


FORMAT = Format(
    "tvm",
    "a TVM library",
    _recognises,
    _inspect,
    lambda _: Metadata(),
    ("relax",),
    loadable=_linked,
    board_files=(
        ["apache-tvm>=0.27", "apache-tvm-ffi"],
        ["tvm/lib/libtvm_runtime.so", "tvm_ffi/lib/libtvm_ffi.so", "apache_tvm-*/METADATA"],
    ),
)
