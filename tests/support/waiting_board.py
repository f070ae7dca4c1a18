"""Imported by a server, this makes each benchmark wait while the path $PACKCALL_TEST_GATE exists,
and then for $PACKCALL_TEST_WAIT seconds."""

import os
import time

import packcall
from packcall.runtime._machine import board_facts


def _facts_after_waiting():
    while os.path.exists(os.environ.get("PACKCALL_TEST_GATE", "")):
        time.sleep(0.005)
    time.sleep(float(os.environ.get("PACKCALL_TEST_WAIT", 0)))
    return board_facts()


packcall.register_func("packcall.board_facts", _facts_after_waiting, override=True)
