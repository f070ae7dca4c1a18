import ctypes
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

import packcall
from support.native import compile_library

HEADER = "#include <packcall/packcall.hpp>\n"
ANSWER = """
#include <packcall/packcall.h>
int %s(void *context, const PCValue *args, int32_t count, PCValue *result) {
    (void)context, (void)args, (void)count;
    *result = pc_int(%d);
    return 0;
}
"""


def library_of(text, path, suffix=".c"):
    path.with_suffix(suffix).write_text(text)
    return compile_library(path.with_suffix(suffix), path)


def test_a_missing_function_names_the_module(lib):
    assert "add" in lib
    assert "subtract" not in lib
    with pytest.raises(ValueError, match=r"testing\.so has no function 'subtract'"):
        lib["subtract"]


@pytest.mark.parametrize("prefix", ["packcall_export_", "packcall_leaf_", "__tvm_ffi_"])
def test_each_spelling_of_an_export_is_found(tmp_path, monkeypatch, prefix):
    library_of(ANSWER % (f"{prefix}answer", 42), tmp_path / "é 1.so")
    monkeypatch.chdir(tmp_path)
    assert packcall.load_module("é 1.so")["answer"]() == 42


def test_a_rebuilt_library_is_loaded_afresh(tmp_path):
    answers = []
    for version in range(3):
        path = library_of(ANSWER % ("packcall_export_answer", version), tmp_path / "lib.so")
        answers.append(packcall.load_module(path)["answer"])
    assert [answer() for answer in answers] == [0, 1, 2]


@pytest.mark.slow
def test_a_rebuilt_library_replaces_its_own_global_functions(tmp_path):
    for version in range(2):
        source = f'{HEADER}PACKCALL_REGISTER_GLOBAL("tests.version", [] {{ return {version}; }});'
        packcall.load_module(library_of(source, tmp_path / "lib.so", ".cpp"))
        assert packcall.get_global_func("tests.version")() == version


def test_a_library_that_changed_in_place_is_refused(tmp_path):
    path = library_of(ANSWER % ("packcall_export_answer", 1), tmp_path / "lib.so")
    packcall.load_module(path)
    os.utime(path, (0, 0))
    with pytest.raises(OSError, match="changed in place while loaded"):
        packcall.load_module(path)


@pytest.mark.slow
def test_an_initialiser_cannot_call_python(tmp_path):
    packcall.register_func("tests.early", lambda: None, override=True)
    source = """
        static std::string refusal = []() -> std::string {
            try {
                packcall::get_global("tests.early")();
                return "allowed";
            } catch (const packcall::Error &error) {
                return error.what();
            }
        }();
        PACKCALL_EXPORT(refusal, [] { return refusal; });
    """
    path = library_of(HEADER + source, tmp_path / "lib.so", ".cpp")
    assert f"from an initialiser of {path}" in packcall.load_module(path)["refusal"]()


def test_a_module_cannot_be_listed(lib):
    with pytest.raises(TypeError, match="not iterable"):
        list(lib)


def test_a_missing_file_or_a_folder_is_refused(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent\.so"):
        packcall.load_module(tmp_path / "absent.so")
    with pytest.raises(IsADirectoryError):
        packcall.load_module(tmp_path)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda data: b"", "not a shared library"),
        (lambda data: b"just some text" * 20, "not a shared library"),
        (lambda data: data[: len(data) // 4], "truncated"),
        (lambda data: data[:18] + b"\xf3\0" + data[20:], "built for"),
    ],
    ids=["empty", "text", "truncated", "another processor"],
)
def test_a_damaged_library_is_refused_by_name(tmp_path, testing_library, damage, words):
    (tmp_path / "lib.so").write_bytes(damage(testing_library.read_bytes()))
    with pytest.raises(OSError, match=words):
        packcall.load_module(tmp_path / "lib.so")


def test_an_undefined_symbol_is_an_error_at_load(tmp_path):
    path = library_of("int nowhere(void); int f(void) { return nowhere(); }", tmp_path / "lib.so")
    with pytest.raises(OSError, match="nowhere"):
        packcall.load_module(path)


@pytest.mark.slow
def test_registering_a_taken_name_fails_the_load(lib, tmp_path):
    source = HEADER + 'PACKCALL_REGISTER_GLOBAL("testing.add", [] {});'
    with pytest.raises(ValueError, match=r"while loading .*testing\.add.* already registered"):
        packcall.load_module(library_of(source, tmp_path / "lib.so", ".cpp"))
    with pytest.raises(ValueError, match="earlier in this process"):
        packcall.load_module(tmp_path / "lib.so")


def test_a_path_that_ctypes_loaded_gives_the_new_code(tmp_path):
    ctypes.CDLL(library_of(ANSWER % ("packcall_export_answer", 1), tmp_path / "lib.so"))
    path = library_of(ANSWER % ("packcall_export_answer", 2), tmp_path / "lib.so")
    assert packcall.load_module(path)["answer"]() == 2


def test_every_thread_learns_that_an_initialiser_failed(tmp_path):
    source = """
        #include <packcall/packcall.h>
        #include <poll.h>
        __attribute__((constructor)) static void fail(void) {
            poll(0, 0, 200);
            pc_error_raise("ValueError", "no device");
        }
    """
    path = library_of(source, tmp_path / "lib.so")
    with ThreadPoolExecutor(4) as pool:
        loads = [pool.submit(packcall.load_module, path) for _ in range(4)]
    assert [str(each.exception()).endswith("no device") for each in loads] == [True] * 4
