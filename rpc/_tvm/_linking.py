"""Turning the .tar of kernels that MetaSchedule's builder exports into a library."""

from packcall.runtime._model import ModelBytes
from packcall.runtime.tvm._format import _is_archive, _unpacked


def linked_kernels(file: ModelBytes) -> bytes:
    """Link an archive of objects into a shared library. Return any other file as it is."""
    if not _is_archive(file.content):
        return file.content
    from packcall.runtime.tvm._link import link  # A worker seldom has a use for it.

    return link(file.name, _unpacked(file))
