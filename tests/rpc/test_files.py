"""The session's folder, and the cache that outlasts it."""

import hashlib
import os
import random
import threading

import numpy as np
import psutil
import pytest

import packcall
from packcall import rpc
from packcall.rpc._wire._payload import PIECE, Outflow
from packcall.rpc._worker._services import Cache
from support.boards import peak_memory
from support.native import compile_library

MIB = 1 << 20


def noise(size, seed):
    return random.Random(seed).randbytes(size)


def digest(data):
    return hashlib.sha256(data).hexdigest()


@pytest.mark.parametrize("size", [0, 1, PIECE, PIECE + 1, 17 * MIB])
def test_a_file_goes_there_and_back(remote, tmp_path, size):
    data = noise(size, size)
    (tmp_path / "a é\n.bin").write_bytes(data)
    remote.upload(tmp_path / "a é\n.bin")
    remote.upload(bytearray(data), "-b")
    assert remote.listdir() == ["-b", "a é\n.bin"]
    assert remote.download("a é\n.bin") == remote.download("-b") == data
    remote.remove("-b")
    assert remote.listdir() == ["a é\n.bin"]


def test_a_pipe_and_a_name_that_is_not_utf8_can_be_uploaded(remote, tmp_path):
    pipe = tmp_path / os.fsdecode(b"\xff")
    os.mkfifo(pipe)
    threading.Thread(target=pipe.write_bytes, args=[b"piped"]).start()
    remote.upload(pipe)
    assert remote.download(remote.listdir()[0]) == b"piped"


def test_functions_on_the_board_start_in_the_sessions_folder(remote):
    remote.upload(b"", "here")
    assert os.listdir(remote.get_function("board.getcwd")()) == ["here"]


def test_a_bad_file_is_named_and_the_session_goes_on(remote, tmp_path):
    remote.upload(b"not a library", "junk.so")
    for use in remote.download, remote.remove, remote.load_module:
        with pytest.raises(FileNotFoundError, match=r"no file 'absent'.*holds 'junk.so'"):
            use("absent")
    with pytest.raises((OSError, packcall.Error), match=r"junk\.so"):
        remote.load_module("junk.so")
    with pytest.raises(FileNotFoundError):
        remote.upload(tmp_path / "absent")
    with pytest.raises(OSError, match="too long"):
        remote.upload(noise(17 * MIB, 0), "x" * 300)
    with pytest.raises(TypeError, match="needs a target"):
        remote.upload(b"bytes")
    assert remote.listdir() == ["junk.so"]


@pytest.mark.parametrize("name", ["../outside", "{outside}", "a/b", "..", ".", "", "a\0b"])
def test_a_name_cannot_leave_the_sessions_folder(remote, tmp_path, name):
    outside = tmp_path / "outside"
    outside.write_bytes(b"private")
    name = name.format(outside=outside)
    ask = remote._peer.ask  # As a client without the checks of this one would.
    for attempt in (
        lambda: remote.upload(b"new", name),
        lambda: ask("upload", name, None, Outflow.of_bytes(b"new")),
        lambda: ask("restore", name, digest(b"new")),
        lambda: ask("download", name, 0),
        lambda: ask("remove", name),
        lambda: ask("load_module", name),
    ):
        with pytest.raises(ValueError, match="not a plain file name"):
            attempt()
    assert outside.read_bytes() == b"private"


def test_a_library_uploaded_again_is_loaded_again(remote, tmp_path):
    modules = []
    for version in 1, 2:
        (tmp_path / "v.c").write_text(f"""
            #include <packcall/packcall.h>
            PC_EXPORT(version)(void *self, const PCValue *args, int32_t count, PCValue *result) {{
                (void)self, (void)args, (void)count;
                *result = (PCValue){{.type = PC_INT, .as_int = {version}}};
                return 0;
            }}
        """)
        remote.upload(compile_library(tmp_path / "v.c", tmp_path / "v.so"))
        modules.append(remote.load_module("v.so"))
    assert [module["version"]() for module in modules] == [1, 2]


def test_a_large_transfer_reports_its_progress(remote):
    data = noise(3 * PIECE, "progress")
    tensor = packcall.empty(len(data), "uint8", remote.cpu(0))
    reports = []
    remote.progress = lambda *report: reports.append(report)
    for transfer in (
        lambda: remote.upload(data, "file"),
        lambda: remote.download("file"),
        lambda: tensor.copyfrom(np.frombuffer(data, "uint8")),
        tensor.numpy,
        lambda: remote.get_function("board.ignore")(data),
    ):
        transfer()
        assert reports == [(part * PIECE, len(data)) for part in (1, 2, 3)]
        reports.clear()
    remote.listdir()
    assert reports == []


def test_sending_takes_no_second_copy(remote):
    worker = psutil.Process(remote.get_function("board.getpid")())
    before = peak_memory(worker)
    tensor = packcall.tensor(np.broadcast_to(np.uint8(1), 128 * MIB), remote.cpu(0))
    assert tensor.numpy()[-1] == 1
    assert peak_memory(worker) - before < (128 + 32) * MIB


# ---- The cache -----------------------------------------------------------------------------------


def sent_by(proxy, action):
    before = proxy.sent()
    with rpc.connect("127.0.0.1", proxy.port) as remote:
        action(remote)
        return proxy.sent() - before


def test_a_second_session_sends_nothing_again_unless_the_entry_is_damaged(board, proxy):
    data = noise(MIB, "twice")

    def upload(remote):
        remote.upload(data, "file")
        assert remote.download("file") == data

    assert sent_by(proxy, upload) > MIB
    assert sent_by(proxy, upload) < 1000
    (board.cache / digest(data)).write_bytes(data[::-1])
    assert sent_by(proxy, upload) > MIB
    assert sent_by(proxy, upload) < 1000


def test_the_board_verifies_a_hash_before_it_keeps_anything(board, remote):
    claimed = digest(b"what it is not")
    with pytest.raises(ValueError, match="does not match its SHA-256"):
        remote._peer.ask("upload", "file", claimed, Outflow.of_bytes(b"forged"))
    with pytest.raises(ValueError, match="does not match its SHA-256"):
        remote._peer.ask("remember", claimed, b"forged")
    with pytest.raises(ValueError, match="not a SHA-256"):
        remote._peer.ask("recall", "../log")
    assert remote.listdir() == []
    assert not (board.cache / claimed).exists()


def test_the_cache_drops_the_least_recently_used_to_stay_in_its_bounds(tmp_path):
    cache = Cache(tmp_path, 30)
    (tmp_path / "notes.txt").write_bytes(bytes(100))
    a, b, c, d = entries = [letter * 10 for letter in (b"a", b"b", b"c", b"d")]
    for age, data in enumerate(entries[:3]):
        cache.put(digest(data), 10, [data])
        os.utime(tmp_path / digest(data), (age, age))
    assert list(cache.get(digest(a))) == [a]
    cache.put(digest(d), 10, [d])
    cache.put(digest(b * 4), 40, [b * 4])
    assert set(os.listdir(tmp_path)) == {"notes.txt", *map(digest, (a, c, d))}


def test_a_cache_that_cannot_be_written_is_only_a_miss(tmp_path, capsys):
    (tmp_path / "file").touch()
    cache = Cache(tmp_path / "file" / "cache", 30)
    cache.put(digest(b"a"), 1, [b"a"])
    assert "cannot write to the cache" in capsys.readouterr().err
    with pytest.raises(KeyError):
        list(cache.get(digest(b"a")))


@pytest.mark.parametrize("sending", [True, False])
def test_an_error_in_the_progress_function_is_not_blamed_on_the_network(remote, sending):
    def report(done, total):
        raise BrokenPipeError(32, "the terminal is gone")

    tensor = packcall.empty(2 * PIECE, "uint8", remote.cpu(0))
    remote.progress = report
    with pytest.raises(rpc.RPCError, match=r"progress function raised BrokenPipe.*terminal"):
        tensor.copyfrom(np.zeros(2 * PIECE, "uint8")) if sending else tensor.numpy()


def test_a_number_is_not_taken_for_a_descriptor_to_upload_and_close(remote):
    with open(__file__) as file, pytest.raises(TypeError, match="not int"):
        remote.upload(file.fileno(), "name")
