# The C types that _channel.py has once Cython has compiled it.

cimport cython
from packcall.rpc._calls._primitives cimport *

cdef Py_ssize_t _HEADER_SIZE, _JOIN_BELOW, TLS_RECORD
cdef long long _MAX_ENVELOPE
cdef unsigned long long _MAX_PAYLOAD
cdef int FETCH, PIPELINED, STREAMED
cdef frozenset PLAIN
cdef object Call, Raise, Return, Inflow, Outflow, _NONE
cdef object _decode, encode_envelope, monotonic


@cython.final
cdef class Failure:
    cdef readonly object error


@cython.final
cdef class Channel:
    cdef object __weakref__
    cdef readonly object socket, lock, refusal
    cdef readonly bint closed
    cdef public bint busy
    cdef public long long waits
    cdef readonly list calls, pipelined
    cdef bint _is_tls
    cdef list _lent
    cdef bytearray _buffer
    cdef object _view
    cdef Py_ssize_t _start, _end

    @cython.locals(size=Py_ssize_t, filled=Py_ssize_t)
    cpdef readinto(self, target)

    @cython.locals(envelope_size=cython.longlong, payload_size=cython.ulonglong)
    cpdef tuple read_message(self)

    @cython.locals(kept=Py_ssize_t)
    cdef _fill(self, Py_ssize_t size)

    @cython.locals(count=Py_ssize_t)
    cdef Py_ssize_t _receive(self, target) except -1

    @cython.locals(sent=Py_ssize_t)
    cpdef write(self, data, more=*)

    cdef _send(self, head, payload)

    cpdef call(self, peer, target, name, args, int flags)

    @cython.locals(values=list)
    cpdef read_outcome(self, peer, reply, size, name, call)

    @cython.locals(flags=int, args=list)
    cpdef answer(self, peer, call, size)

    cpdef reply(self, peer, outcome, changed, bint fetch)


@cython.locals(envelope=bytes, size=cython.ulonglong)
cpdef tuple pack(peer, message, changed, bint fetch, stream)

cdef bint _are_plain(values) except -1
