"""packcall's client, pointed at TVM's own server or tracker, says what it found."""

import socket

import pytest

from packcall import rpc

pytestmark = [pytest.mark.one_binding, pytest.mark.slow]


@pytest.fixture(scope="module")
def tvm_own(tvm):
    with socket.create_server(("127.0.0.1", 0)) as probe:  # TVM cannot be given port 0.
        first = probe.getsockname()[1]
    yield tvm(
        """
        import tvm.rpc.tracker
        where = dict(host="127.0.0.1", port=first, port_end=first + 100, silent=True)
        pair = {"server": tvm.rpc.Server(**where), "tracker": tvm.rpc.tracker.Tracker(**where)}
        result = {kind: each.port for kind, each in pair.items()}
        """,
        first=first,
    )
    tvm("for each in pair.values(): each.terminate()")


@pytest.mark.parametrize("connect", [rpc.connect, rpc.connect_tracker])
@pytest.mark.parametrize("kind", ["server", "tracker"])
def test_it_is_named_and_unharmed(tvm, tvm_own, connect, kind):
    with pytest.raises(rpc.ProtocolError, match=f"is an Apache TVM RPC {kind}.*--tvm-compat"):
        connect("127.0.0.1", tvm_own[kind])
    tvm("tvm.rpc.connect('127.0.0.1', server).cpu(0).exist", **tvm_own)
    assert tvm("result = tvm.rpc.connect_tracker('127.0.0.1', tracker).summary()", **tvm_own)
