"""Installing, repeating, and failing, through a real sshd."""

import fcntl
import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import packcall
from packcall._deploy import _connection
from packcall._deploy._choice import FURTHER_RUNTIMES, Runtime
from packcall._deploy._connection import DeployError
from packcall._deploy._python import fetch, from_conda_forge
from support.sshd import write_program
from support.wheels import write_packcall, write_wheel

pytestmark = pytest.mark.one_binding


def snapshot(folder):
    return {path: path.lstat().st_mtime_ns for path in folder.rglob("*")}


def test_a_plan_an_install_and_a_repeat(board):
    (board.sshd.home / ".bashrc").write_text("printf 'Welcome'\n")
    before = snapshot(board.sshd.home)
    plan = board.deploy("--dry-run", *board.service).out
    assert "Would install" in plan
    assert f'"--port={board.port}"' in plan
    assert snapshot(board.sshd.home) == before
    assert not board.unit.exists()

    first = board.json()
    assert len(board.sshd.connections) == 2  # One login, so one password, for each deploy.
    assert (first["action"], first["doctor"]["healthy"], first["ok"]) == ("install", True, True)
    assert first["board"]["machine"] == os.uname().machine
    assert board.version() == "1"
    assert first["command"] == str(board.sshd.home / ".local/bin/packcall")
    assert subprocess.check_output([first["command"], "--version"]) == b"packcall 1\n"

    again = board.json()
    assert (again["action"], again["release"], again["wheels"]) == ("keep", first["release"], [])


@pytest.mark.slow
def test_a_release_that_does_not_work_changes_nothing(board):
    board.deploy()
    write_packcall(board.wheels, "2", on_import="import os; os.kill(os.getpid(), 9)")
    error = board.deploy(status=1).err
    assert "died of SIGKILL" in error
    assert "still has release 1-" in error
    assert (board.version(), board.releases()) == ("1", ["1"])


@pytest.mark.slow
def test_a_transfer_that_is_cut_changes_nothing(board, monkeypatch):
    board.deploy()
    monkeypatch.setattr(_connection.shutil, "copyfileobj", lambda file, to: to.write(file.read(99)))
    assert "did not arrive whole" in board.deploy("--force", status=1).err
    assert (board.version(), board.releases()) == ("1", ["1"])


@pytest.mark.very_slow
def test_two_releases_are_kept_and_a_damaged_one_is_replaced(board):
    board.deploy()
    next(board.root.glob("current/lib/*/site-packages/packcall/cli.py")).write_text("broken(")
    (board.root / "releases/0-left-by-a-power-cut").mkdir()
    assert board.json()["action"] == "install"
    newer = write_packcall(board.wheels, "2", healthy=False)
    out, err = board.deploy(status=1)
    assert "Examined." in out
    assert "is installed on" in err
    assert (board.version(), board.releases()) == ("2", ["1", "2"])

    newer.unlink()
    assert board.json()["action"] == "switch"
    assert board.version() == "1"


@pytest.mark.very_slow
def test_a_server_started_by_hand_keeps_its_release(board):
    write_packcall(board.wheels, "1", before_serving="print(flush=True); sys.exit(input())")
    board.deploy()
    command, pipe = [board.root / "current/bin/packcall", "server"], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe) as server:
        server.stdout.readline()
        for version in "23":
            write_packcall(board.wheels, version)
            board.deploy()
        assert board.releases() == ["1", "2", "3"]
    board.deploy()
    assert board.releases() == ["2", "3"]


@pytest.mark.slow
def test_two_deploys_at_once_take_turns(board):
    board.root.mkdir(parents=True)
    waiting = set()

    def run(who):
        def on_step(step, *_):
            waiting.update([who] if step.startswith("Waiting") else [])
            if len(waiting) == 2:
                lock.close()

        return packcall.deploy(board.sshd.destination, from_=board.wheels, progress=on_step).action

    with open(board.root / "lock", "w") as lock, ThreadPoolExecutor() as pool:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert sorted(pool.map(run, "ab")) == ["install", "keep"]
    assert (board.version(), board.releases()) == ("1", ["1"])


def test_the_runtime_that_came_with_pycoral_is_kept(board, tmp_path, monkeypatch):
    for name in "pycoral/utils/edgetpu.py", "tflite_runtime/interpreter.py", "numpy/__init__.py":
        (tmp_path / "apt" / name).parent.mkdir(parents=True)
        (tmp_path / "apt" / name).touch()
    python = shlex.quote(sys.executable)
    board.program("python3.9", f'PYTHONPATH={shlex.quote(str(tmp_path))}/apt exec {python} "$@"')
    asked = []
    monkeypatch.setattr(
        "packcall._deploy._wheels.download", lambda _, r, *__: asked.extend(r) or []
    )
    assert "pycoral" in board.json()["engine"]
    assert asked == ["numpy<2"]
    find = "import importlib.util as u; print(u.find_spec('numpy'), u.find_spec('pycoral') is None)"
    found = subprocess.check_output([board.root / "current/bin/python", "-Ic", find], text=True)
    assert found == "None False\n"


@pytest.mark.slow
def test_with_and_python_are_remembered_until_they_are_forgotten(board):
    write_program(theirs := board.sshd.home / ".local/bin/packcall", "echo from pip")
    board.program("mine", f'exec {shlex.quote(sys.executable)} "$@"')
    first = board.json("--with=a==1", "--with=b", "--python=mine")
    assert first["command"] == str(board.root / "current/bin/packcall")
    assert "from pip" in theirs.read_text()
    assert "Keeping --python mine --with a==1 --with b" in board.deploy("--dry-run").err
    again = board.json()
    assert (again["action"], again["board"]) == ("keep", first["board"])
    assert board.json("--with=A==2", "--dry-run")["requirements"] == ["A==2", "b"]
    assert board.json("--forget")["requirements"] == []
    assert "which the board has" in board.json("--dry-run")["python"]


@pytest.mark.slow
def test_a_further_runtime_may_be_a_few_files_of_a_wheel(board, monkeypatch):
    big = write_wheel(board.wheels, "big", {"big/lib/libsmall.so": "", "big/compiler.py": ""})
    engine = next(board.wheels.glob("ai_edge*"))
    monkeypatch.setitem(FURTHER_RUNTIMES, "small", Runtime(["big"], files=["big/lib/*.so"]))
    download = lambda _, wanted, *__: [big if "big" in wanted else engine]  # noqa: E731
    monkeypatch.setattr("packcall._deploy._wheels.download", download)
    board.deploy("--with=small")
    assert [x.name for x in board.root.glob("current/lib/*/*/big/**/*.*")] == ["libsmall.so"]


def test_a_dry_run_for_a_board_with_no_python_says_what_it_would_bring(board):
    board.program("python3", "exit 127")
    board.program("getconf", "exit 127")
    plan = board.deploy("--dry-run", *board.service).out
    assert "from conda-forge, as the board has no Python" in plan
    assert "User=1000" in plan
    assert not list(board.sshd.home.iterdir())


@pytest.mark.slow
def test_a_download_with_the_wrong_hash_is_not_used(board, tmp_path, monkeypatch):
    board.program("python3", "exit 127")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("PACKCALL_CONDA_CHANNEL", (tmp_path / "mirror").as_uri())
    assert "name a Python's .tar.gz with --python" in board.deploy(status=1).err
    for file, _ in from_conda_forge(os.uname().machine, 11).packages:
        write_program(tmp_path / "mirror" / file, "changed")
    assert "wrong SHA-256" in board.deploy(status=1).err
    assert not (tmp_path / "cache").exists()


@pytest.mark.very_slow
def test_a_python_from_a_file_is_remembered_and_goes_with_its_last_release(board, tmp_path):
    if not (python := from_conda_forge(os.uname().machine, 9)).archive.exists():
        fetch(python)
    (file := tmp_path / "python.tar.gz").write_bytes(python.archive.read_bytes()[:-99999])
    assert "is damaged" in board.deploy("--python", file, status=1).err
    file.write_bytes(python.archive.read_bytes())
    assert "/pythons/cpython-3.9." in board.json("--python", file)["board"]["python"]
    next(board.root.glob("pythons/*/lib/python3.9/ssl.py")).unlink()
    assert "Sending" in board.deploy("--python", file).err
    file.unlink()
    assert board.json()["action"] == "keep"
    board.deploy("--forget")
    assert len(list(board.root.glob("pythons/*"))) == 1
    board.deploy("--force")
    assert not list(board.root.glob("pythons/*"))


def test_a_32_bit_system_under_a_64_bit_kernel_is_refused(board):
    board.program("dd", r"printf '\001'")  # This is the ELF class of its shell.
    assert "has a 32-bit system" in board.deploy(status=1).err
    assert not list(board.sshd.home.iterdir())


def test_a_missing_python_is_named_and_stays_text(board):
    error = board.deploy("--python", '~/it\'s $(touch "$HOME/ran")', status=1).err
    assert "no Python that runs as" in error
    assert not list(board.sshd.home.iterdir())


def test_a_python_that_hangs_is_given_up(board, monkeypatch):
    monkeypatch.setattr("packcall._deploy._survey._PROBE_SECS", 0.2)
    board.program("stuck", "sleep 50")
    assert "did not start within 0.2 s" in board.deploy("--python=stuck", status=1).err


def test_a_refused_login_gives_the_reason(board):
    board.sshd.ssh_config.with_name("user_key.pub").write_text("")
    assert "Permission denied" in board.deploy(status=1).err


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        (["--key=coral"], "only with --service"),
        (["--service"], "needs --credentials"),
        (["--service", "--host=board"], "needs --credentials"),
        (["--service", "--insecure", "--key=coral"], "need --tracker"),
        (["--service", "--insecure", "--tracker=127.0.0.1:1"], "needs a key"),
        (["--service", "--insecure", "--tracker=127.0.0.1:1", "--key=a\nb"], "is not a key"),
        (["--service", "--insecure", "--host="], "--host needs"),
        (["--service", "--tracker=127.0.0.1:1", "--key=k", "--custom-addr=a b"], "must name this"),
        (["--with=mine @ file:///mine-1.tar.gz"], "only wheels"),
        (["--with=PackCall>1"], "never from an index"),
        (["--with=tflite-runtime", "--with=ai_edge_litert"], "only one"),
        (["--with=--pre"], "is not a requirement"),
        (["--port=9090"], "only with --service"),
    ],
)
def test_bad_usage_does_not_reach_the_board(board, options, complaint):
    assert complaint in board.deploy(*options, status=2).err
    assert not board.sshd.connections


def test_the_laptops_own_tracker_address_is_not_given_to_the_board(board, monkeypatch):
    monkeypatch.setenv("PACKCALL_TRACKER", "localhost:1")
    error = board.deploy(*board.service, "--key=coral", status=2).err
    assert "as the board sees it" in error


@pytest.mark.slow
def test_with_tvm_brings_two_libraries_out_of_two_wheels(board, monkeypatch):
    files = {"tvm/lib/libtvm_runtime.so": "", "tvm/lib/libtvm_compiler.so": ""}
    ffi = {"tvm_ffi/lib/libtvm_ffi.so": ""}
    wheels = {
        ("apache-tvm>=0.27", "apache-tvm<9"): write_wheel(board.wheels, "apache_tvm", files),
        ("apache-tvm-ffi",): write_wheel(board.wheels, "apache_tvm_ffi", ffi),
    }
    engine = next(board.wheels.glob("ai_edge*"))
    download = lambda _, wanted, *__: [wheels.get(tuple(wanted), engine)]  # noqa: E731
    monkeypatch.setattr("packcall._deploy._wheels.download", download)
    board.deploy("--with=tvm<9")
    sent = sorted(each.name for each in board.root.glob("current/lib/*/*/tvm*/**/*.*"))
    assert sent == ["libtvm_ffi.so", "libtvm_runtime.so"]

    working = board.releases()
    write_wheel(board.wheels, "apache_tvm", {"tvm/lib/libtvm_runtime.so": "raise OSError('SVE')"})
    write_wheel(board.wheels, "apache_tvm_ffi", ffi)
    assert "does not work:\nOSError: SVE" in board.deploy("--force", status=1).err
    assert board.releases() == working


@pytest.mark.slow
def test_the_laptops_runtimes_come_unasked_if_they_can_be_had(board, monkeypatch):
    engine = next(board.wheels.glob("ai_edge*"))

    def download(_, wanted, *__):
        if "onnxruntime==1.30" in wanted:
            return [write_wheel(board.wheels, "ort", {"onnxruntime/capi/libonnxruntime.so": ""})]
        if any("tvm" in each for each in wanted):
            raise DeployError("there is no such release")
        return [engine]

    def laptop_has(**versions):
        monkeypatch.setattr("packcall._deploy._choice.runtimes_here", lambda: versions)

    monkeypatch.setattr("packcall._deploy._wheels.download", download)
    write_wheel(board.wheels, "ort")
    laptop_has(onnx="1.30", tvm="0.28.dev0")
    out, err = board.deploy()
    assert ("With:   onnx==1.30" in out, "tvm" in out) == (True, False)
    assert "Leaving out tvm" in err
    assert list(board.root.glob("current/lib/*/*/onnxruntime/capi/*"))
    assert "no such release" in board.deploy("--with=tvm", status=1).err
    laptop_has()  # A colleague's deploy takes nothing away.
    again = board.json()
    assert (again["action"], again["runtimes"]) == ("keep", ["onnx==1.30"])
    assert board.json("--forget", "--dry-run")["runtimes"] == []


def test_a_phone_is_given_no_service_and_no_odd_serial(monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(ValueError, match="`packcall server --on adb://A1`"):
        packcall.deploy("adb://A1", service=True, insecure=True)
    for verb in packcall.deploy, packcall.Board:
        with pytest.raises(ValueError, match=r"is not adb://\[SERIAL\]"):
            verb("adb://-d")
