"""Apache TVM's client and its server on loopback. It runs in an environment that has TVM.

It reads lines of a job, a size and a count, and prints the seconds that so many of the job took.
The "size" of `call_packcall` is the port of a packcall server, to which `upload` then goes too.
"""

import sys
import time
import timeit

import numpy as np
import tvm
from tvm import rpc

SETTLE = 0.1  # For the server to be idle again.


def connect(server):
    remote = rpc.connect("127.0.0.1", server.port)
    return remote, remote.get_function("testing.echo")


def time_connecting(server):
    time.sleep(SETTLE)
    start = time.perf_counter()
    _, echo = connect(server)
    echo(1)
    return time.perf_counter() - start


def main():
    server = rpc.Server(host="127.0.0.1", silent=True)
    session = packcall = None
    for line in sys.stdin:
        job, size, count = line.split()
        if job == "connect":
            session = None
            seconds = sum(time_connecting(server) for _ in range(int(count)))
        elif job == "call_packcall":
            packcall = packcall or rpc.connect("127.0.0.1", int(size))
            seconds = time_job(packcall, packcall.get_function("board.echo"), "call", 0, int(count))
        elif job == "upload":
            seconds = time_job(packcall, None, job, int(size), int(count))
        else:
            session = session or connect(server)
            seconds = time_job(*session, job, int(size), int(count))
        print(seconds, flush=True)
    del session, packcall
    server.terminate()


def time_job(remote, echo, job, size, count):
    if job == "call":
        return timeit.timeit(lambda: echo(1), number=count)
    if job == "upload":
        return timeit.timeit(lambda: remote.upload(bytearray(size), "large"), number=count)
    array = np.ones(size, "uint8")
    tensor = tvm.runtime.empty([size], "uint8", remote.cpu(0))
    return timeit.timeit(
        tensor.numpy if job == "fetch" else lambda: tensor.copyfrom(array), number=count
    )


if __name__ == "__main__":
    main()
