# The functions of _primitives.py, in C. The compiled channel calls these in their place.
#
# Compiled code does not run signal handlers by itself. So each function that blocks runs them
# first, or a Ctrl-C that came just before would go unheeded until the peer answered.

from cpython.buffer cimport PyBUF_SIMPLE, PyBUF_WRITABLE, PyBuffer_Release, PyObject_GetBuffer
from cpython.bytes cimport PyBytes_FromStringAndSize
from cpython.exc cimport PyErr_CheckSignals, PyErr_SetFromErrno
from libc.errno cimport EINTR, errno
from libc.stdint cimport uint32_t, uint64_t
from libc.string cimport memcpy
from posix.uio cimport iovec, writev

cdef extern from "<sys/socket.h>" nogil:
    Py_ssize_t recv(int descriptor, void *buffer, size_t size, int flags)
    Py_ssize_t send(int descriptor, const void *data, size_t size, int flags)


cdef inline (uint32_t, uint64_t) unpack_header(unsigned char *data, Py_ssize_t start) noexcept:
    return load_little_endian(data + start, 4), load_little_endian(data + start + 4, 8)


cdef inline bytes with_header(bytes envelope, uint64_t payload_size):
    cdef bytes frame = PyBytes_FromStringAndSize(NULL, 12 + len(envelope))
    store_little_endian(frame, 4, len(envelope))
    store_little_endian(<unsigned char *>frame + 4, 8, payload_size)
    memcpy(<char *>frame + 12, <char *>envelope, len(envelope))
    return frame


cdef inline Py_ssize_t receive_some(sock, target) except -1:
    cdef int descriptor = sock.fileno()
    cdef Py_buffer view
    cdef Py_ssize_t count = -1
    PyObject_GetBuffer(target, &view, PyBUF_WRITABLE)
    try:
        while count < 0:
            PyErr_CheckSignals()
            with nogil:
                count = recv(descriptor, view.buf, view.len, 0)
            if count < 0 and errno != EINTR:
                PyErr_SetFromErrno(OSError)
        return count
    finally:
        PyBuffer_Release(&view)


cdef inline Py_ssize_t send_some(sock, data, more) except -1:
    cdef int descriptor = sock.fileno()
    cdef Py_buffer first, second
    cdef iovec parts[2]
    cdef Py_ssize_t count
    PyErr_CheckSignals()
    PyObject_GetBuffer(data, &first, PyBUF_SIMPLE)
    try:
        PyObject_GetBuffer(more, &second, PyBUF_SIMPLE)
        parts[0], parts[1] = iovec(first.buf, first.len), iovec(second.buf, second.len)
        with nogil:
            if second.len:
                count = writev(descriptor, parts, 2)
            else:
                count = send(descriptor, first.buf, first.len, 0)
        PyBuffer_Release(&second)
        if count < 0 and errno != EINTR:
            PyErr_SetFromErrno(OSError)
        return max(count, 0)
    finally:
        PyBuffer_Release(&first)


cdef inline uint64_t load_little_endian(unsigned char *data, int size) noexcept:
    cdef uint64_t number = 0
    cdef int index
    for index in range(size):
        number |= <uint64_t>data[index] << 8 * index
    return number


cdef inline void store_little_endian(unsigned char *data, int size, uint64_t number) noexcept:
    cdef int index
    for index in range(size):
        data[index] = number >> 8 * index & 0xFF
