"""`bench --on` over a link of 20 ms and 20 Mbit/s, in a network namespace.

Not every kernel has netem, so a proxy makes the link. It does not delay TCP's own handshakes.
"""

import json
import subprocess
import sys

import pytest

import modelgen
from support.boards import TESTS, Board
from support.network import hosts

pytestmark = pytest.mark.timeout(300)

ROUND_TRIP, BITS_PER_SECOND = 0.020, 20e6

LAPTOP = f"""
import json, statistics, sys, time, packcall
from unittest import mock
from packcall.rpc._calls._peer import Peer
from support.proxy import Proxy

def bench(round_trip):
    with Proxy(int(sys.argv[1]), round_trip) as link:
        link.bytes_per_second = {BITS_PER_SECOND} / 8
        start = time.perf_counter()
        packcall.bench(sys.argv[2], on=f"127.0.0.1:{{link.port}}", runs=5, warmup=1)
        return time.perf_counter() - start

first = bench({ROUND_TRIP})
pairs = [(bench({ROUND_TRIP}), bench(0)) for _ in range(int(sys.argv[3]))]
with mock.patch.object(Peer, "call", autospec=True, side_effect=Peer.call) as calling:
    bench(0)
waiting = statistics.median(slow - fast for slow, fast in pairs)
later = statistics.median(slow for slow, _ in pairs)
calls = calling.call_count - 1  # The first opens a connection, and then calls itself.
print(json.dumps([first, later, waiting, calls]))
"""


def test_round_trips_in_bench(figure, tmp_path, quick):
    model = tmp_path / "model.tflite"
    model.write_bytes(modelgen.tiny.affine() if quick else modelgen.mobilenet_v2())
    with hosts(1) as (host,), Board(tmp_path, prefix=host.prefix) as board:
        command = sys.executable, "-c", LAPTOP, str(board.port), model, "1" if quick else "9"
        printed = host.run(*command, cwd=TESTS, stdout=subprocess.PIPE).stdout
    first, later, waiting, calls = json.loads(printed)
    name = "bench --on, MobileNetV2, 20 ms and 20 Mbit/s:"
    figure(f"{name} calls", calls, "round trips", at_most=6)
    figure(f"{name} all waiting, with opening and closing", waiting / ROUND_TRIP, "round trips")
    figure(f"{name} with the model in the board's cache", later, "s")
    figure(f"{name} sending the model", first, "s")
