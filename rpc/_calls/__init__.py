"""Calls: values, handles and exceptions, as both ends of a session treat them."""

from packcall.ffi import backend

if backend == "cython":  # setup.py puts the compiled _channel there, to be found before its source.
    __path__.insert(0, f"{__path__[0]}/compiled")
