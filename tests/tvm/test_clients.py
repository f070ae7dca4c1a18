"""TVM's own client, on our server."""

import pytest

from modelgen import tiny
from packcall import rpc
from support.boards import Board, eventually
from support.edgetpu import StandIn, compiled_model
from support.tvm import TvmError

pytestmark = [pytest.mark.one_binding, pytest.mark.slow]

CONNECT = """
remote = tvm.rpc.connect("127.0.0.1", port, key, session_timeout=timeout)
dev, get = remote.cpu(0), remote.get_function
"""
HANG_UP = 'get("CloseRPCConnection")()'


@pytest.fixture(scope="module")
def board(tmp_path_factory):
    folder = tmp_path_factory.mktemp("board")
    with StandIn(folder / "lib") as tpu, pytest.MonkeyPatch.context() as patch:
        for name, value in tpu.environment.items():
            patch.setenv(name, value)
        with Board(folder, "--tvm-compat", "--key=coral") as running:
            patch.undo()
            yield running
    assert "Traceback" not in running.log()


@pytest.fixture
def connect(tvm):
    opened = []

    def open_session(server, key="", timeout=0):
        tvm(CONNECT, port=server.port, key=key, timeout=timeout)
        opened.append(server)

    yield open_session
    if opened:
        tvm(HANG_UP)


@pytest.fixture
def client(tvm, board, connect):
    connect(board)
    return tvm


def failure(tvm, code, **given):
    with pytest.raises(TvmError) as caught:
        tvm(code, **given)
    return str(caught.value)


def test_values_make_the_round_trip(client):
    client("""
        echo = get("board.echo")
        for value in None, True, -2**63, 1.5, "", "é", "long enough " * 9, b"", b"a\\0b", b"x" * 99:
            assert echo(value) == value and isinstance(echo(value), type(value)), value
        assert echo(tvm.DataType("float16")) == "float16"
        assert get("board.loads")('"a\\\\u0000b and more"') == "a\\0b and more"
        kept = get("board.track")()
        assert get("board.tracked")() == 1
        get("board.ignore")(echo(kept))
        del kept
        assert get("board.tracked")() == 0
    """)


def test_an_error_keeps_its_type_and_the_session(client):
    assert "KeyError: 'lost'" in failure(client, 'get("board.throw")("KeyError", "lost")')
    assert "no function" in failure(client, 'get("board.missing")')
    assert "export_library" in failure(client, "remote.system_lib()")
    assert client('result = get("board.echo")(1)') == 1


def test_tensors(client):
    client("""
        for shape in (), (0, 3), (2, 3), (1100, 2000):  # The last takes several packets.
            for dtype in "float32", "int8", "bool":
                array = np.random.default_rng(0).integers(0, 2, shape).astype(dtype)
                there = tvm.runtime.tensor(array, dev)
                for each in there, there.copyto(dev), get("board.echo")(there):
                    np.testing.assert_array_equal(each.numpy(), array, strict=True)
        whole = tvm.runtime.tensor(np.arange(6, dtype="int32"), dev)
        part = get("board.echo")(whole._create_view((2, 2), "int32", 8))
        assert part.numpy().tolist() == [[2, 3], [4, 5]]
        part.copyfrom(np.zeros((2, 2), "int32"))
        assert whole.numpy().tolist() == [0, 1, 0, 0, 0, 0]
        dev.sync()
        assert dev.exist and not remote.cuda(0).exist
    """)
    assert "has no cuda(0)" in failure(client, 'tvm.runtime.empty((1,), "int8", remote.cuda(0))')
    assert "4 lanes" in failure(client, 'tvm.runtime.empty((1,), "float32x4", dev)')


def test_files_stay_in_the_sessions_folder(client, tmp_path):
    client("""
        contents = bytearray(np.random.default_rng(0).bytes(5 << 20))
        remote.upload(contents, "a")
        remote.upload(bytearray(), "b")
        assert remote.download("a") == contents and remote.listdir(".") == "a,b"
        remote.remove("a")
    """)
    assert "no file 'a'" in failure(client, 'remote.download("a")')
    assert "can be listed" in failure(client, 'remote.listdir("..")')
    assert "no file 'a.tar'" in failure(client, 'remote.load_module("a.tar")')
    assert "does not link" in failure(client, 'remote.load_module("a.o")')
    client('remote.remove("a"), remote.remove("")')  # TVM's own server lets both pass.
    for use in "upload(bytearray(1), name)", "download(name)", "remove(name)", "load_module(name)":
        for name in "../outside", tmp_path / "outside":
            assert "not a plain file name" in failure(client, f"remote.{use}", name=name)


def test_a_vector_add_is_compiled_uploaded_run_and_timed(client, tmp_path):
    results = client(
        """
        from tvm import te
        a, b = (te.placeholder((1024,), name=name) for name in "ab")
        c = te.compute((1024,), lambda i: a[i] + b[i], name="c")
        add = te.create_prim_func([a, b, c]).with_attr("global_symbol", "add")
        tvm.compile(add, target="llvm").export_library(path)
        remote.upload(path)
        lib = remote.load_module("add.so")
        x = np.arange(1024, dtype="float32")
        args = [tvm.runtime.tensor(each, dev) for each in (x, x, 0 * x)]
        lib["add"](*args)
        np.testing.assert_array_equal(args[2].numpy(), 2 * x)
        result = list(lib.time_evaluator("add", dev, number=10, repeat=3)(*args).results)
        """,
        path=tmp_path / "add.so",
    )
    assert len(results) == 3
    assert all(0 < each < 0.01 for each in results)
    assert "no function" in failure(client, 'lib["other"]')
    assert "no function 'other'" in failure(client, 'lib.time_evaluator("other", dev)')
    assert "has no cuda" in failure(client, 'lib.time_evaluator("add", remote.cuda(0))')


def test_no_option_of_the_timer_is_ignored(client, tmp_path):
    timer = "remote._sess.time_evaluator"
    for option in "min_repeat_ms=60", "repeat=2, cooldown_interval_ms=60":
        elapsed = client(f"""
            import time
            start = time.monotonic()
            {timer}("board.ignore", dev, {option})()
            result = time.monotonic() - start
        """)
        assert elapsed >= 0.06
    prepared = f'{timer}("board.ignore", dev, f_preproc="board.throw")("KeyError", "first")'
    assert "KeyError: 'first'" in failure(client, prepared)
    for option, complaint in {
        'f_preproc="nothing"': "no global function 'nothing'",
        "cache_flush_bytes=-1": "cache_flush_bytes must be",
        "repeats_to_cooldown=0": "repeats_to_cooldown must be",
        "limit_zero_time_iterations=-1": "limit_zero_time_iterations must be",
    }.items():
        assert complaint in failure(client, f'{timer}("board.ignore", dev, {option})')


def load(client, model, runtime="tflite"):
    code = f"""
        module = get("tvm.{runtime}_runtime.create")(bytearray.fromhex(model), dev)
        names = "set_input", "invoke", "get_output", "set_num_threads"
        set_input, invoke, get_output, set_num_threads = (module[name] for name in names)
    """
    client(code, model=model.hex())


def test_the_tflite_runtime_is_back(client):
    load(client, tiny.affine())
    client("""
        timer = module.time_evaluator("invoke", dev, repeat=2)
        set_num_threads(3)
        set_input(0, tvm.runtime.tensor(np.float32([[1, 2, 3, 4]]), dev))
        for threads in 2, 2, -1:
            set_num_threads(threads)
            assert len(timer().results) == 2
            invoke()
            assert get_output(0).numpy().tolist() == [[3, 5, 7, 9]]
    """)
    assert "num_threads" in failure(client, "set_num_threads(-2)")
    assert "int8" in failure(client, 'set_input(0, tvm.runtime.empty((1, 4), "int8", dev))')
    with pytest.raises(TvmError, match="ModelError"):
        load(client, b"not a model")


def test_a_change_of_threads_never_loses_state(client):
    load(client, tiny.running_total())
    client('set_input(0, tvm.runtime.tensor(np.ones((1, 2), "float32"), dev)); invoke()')
    assert "before the first invoke" in failure(client, "set_num_threads(2)")


def test_the_edge_tpu_runtime_is_back(client):
    load(client, compiled_model(), "edgetpu")
    assert client("""
        set_input(0, tvm.runtime.tensor(np.uint8([[1, 2, 3, 4]]), dev))
        set_num_threads(2)
        invoke()
        result = get_output(0).numpy().tolist()
    """) == [[2, 3, 4, 5]]


def test_a_crash_is_named_and_sticks_and_the_board_lives_on(client, board):
    client('there = tvm.runtime.empty((1,), "int8", dev); there.numpy()')
    first = failure(client, 'get("board.crash")("segfault", "last words")')
    for part in "WorkerCrashedError", "pi4-a", "SIGSEGV", "board.crash", "last words":
        assert part in first
    with board.connect():
        for code in 'get("board.echo")', "there.numpy()", 'remote.upload(bytearray(1), "a")':
            assert failure(client, code) == first
        client('remote.remove("a"); del there')


def test_a_time_out_is_tvms_own_error(tvm, board, connect):
    connect(board, timeout=0.3)
    first = failure(tvm, 'get("board.hang")()')
    assert first.startswith("RPCSessionTimeoutError")
    assert "limit of 0.3 s" in first
    assert failure(tvm, 'get("board.echo")') == first


def test_the_servers_limits_apply(tvm, connect):
    options = {"port": 0, "cache_size": 0, "imports": "support.board_functions"}
    with rpc.Server(tvm_compat=True, client_timeout=0.3, session_limit=1, **options) as server:
        connect(server)
        assert "--session-limit" in failure(tvm, 'get("board.sleep")(9)')  # A call is not silence.
        connect(server)
        eventually(lambda: is_free(server))
        assert "--client-timeout" in failure(tvm, 'get("board.echo")')
        connect(server)
    assert "the server was shut down" in failure(tvm, 'get("board.echo")')


def is_free(server):
    try:
        rpc.connect("127.0.0.1", server.port).close()
    except rpc.BoardBusyError:
        return False
    return True


def test_a_busy_board_says_who_holds_it(tvm, board, connect):
    with board.connect(), pytest.raises(TvmError, match=r"is busy: .*pid \d+.* has held it"):
        connect(board)
    connect(board, key="coral")
    with pytest.raises(rpc.BoardBusyError, match=r"a TVM client from 127\.0\.0\.1"):
        board.connect()


def test_what_cannot_be_served_is_refused_at_once(tvm, board, connect):
    with pytest.raises(TvmError, match="cannot find server that matches key"):
        connect(board, key="jetson")
    with pytest.raises(TvmError, match="session_timeout"):
        connect(board, timeout=-1)
    code = 'tvm.rpc.connect("127.0.0.1", port, session_constructor_args=["rpc.Connect"])'
    assert "no session_constructor_args" in failure(tvm, code, port=board.port)


def test_it_is_off_by_default(tvm, connect, caplog):
    with rpc.Server(port=0) as server, pytest.raises(TvmError, match="without --tvm-compat"):
        connect(server)
    assert "without --tvm-compat" in caplog.text


def test_it_is_no_way_round_credentials(tvm, connect, tmp_path, monkeypatch):
    rpc.keygen(tmp_path / "lab.pem")
    monkeypatch.setenv("PACKCALL_CREDENTIALS", str(tmp_path / "lab.pem"))
    for insecure in False, True:
        with pytest.raises(ValueError, match="way round"):
            rpc.Server(port=0, tvm_compat=True, insecure=insecure)
    with rpc.Server(port=0) as server, pytest.raises(TvmError, match="without --tvm-compat"):
        connect(server)


def test_it_needs_insecure_beyond_loopback(monkeypatch):
    monkeypatch.setattr("packcall.rpc._service.is_loopback", lambda _: False)
    with pytest.raises(ValueError, match="--insecure"):
        rpc.Server(port=0, tvm_compat=True)
