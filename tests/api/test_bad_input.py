"""Files that once hung packcall, filled its memory or gave a traceback."""

import json
import os
import resource
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import packcall
from modelgen import tiny
from support import pictures

pytestmark = [pytest.mark.one_binding, pytest.mark.usefixtures("files"), pytest.mark.timeout(30)]

LATIN_1 = os.fsdecode(b"caf\xe9")
ALIASES = "a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(40))


@pytest.fixture
def files(here):
    Path("m.tflite").write_bytes(pictures.classifier())
    pictures.class_folders()


@pytest.mark.parametrize("is_labels", [False, True])
@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("bad.yaml", f"{ALIASES}names: *a40\nval: *a40", "alias"),
        ("bad.yaml", "names: " + "[" * 10**4, "nest"),
        ("bad.json", "[" * 10**5 + "]" * 10**5, "(nest|recursion)"),
        ("bad.yaml", "val: set\nnames:\n\t- red", "YAML at line 3"),
    ],
    ids=range(4),
)
def test_a_hostile_document_is_refused_by_name(on, name, text, cause, is_labels):
    Path(name).write_text(text)
    data, labels = ("set", name) if is_labels else (name, None)
    with pytest.raises(ValueError, match=f"{name}.*{cause}"):
        packcall.evaluate("m.tflite", data, labels=labels, on=on)


def test_a_pipe_among_pictures_is_named(on):
    os.mkfifo("set/red/pipe.png")
    found = packcall.evaluate("m.tflite", "set", on=on)
    assert (found.samples, "pipe.png" in found.skipped[0]) == (3, True)
    assert "pipe.png" in str(
        packcall.compare_outputs("m.tflite", "m.tflite", "set", on=on).failures
    )


@pytest.mark.parametrize("mask", [np.zeros((0, 0), int), np.full((8, 8), 16777215)], ids=range(2))
def test_an_impossible_mask_is_named(on, mask):
    pictures.save("masks/images/a.png", 0)
    Path("masks/masks").mkdir()
    np.save("masks/masks/a.npy", mask)
    with pytest.raises(ValueError, match=r"a\.npy"):
        packcall.evaluate(tiny.fixed_outputs(np.zeros((1, 32, 32, 3))), "masks", on=on)


@pytest.mark.slow
def test_a_full_folder_for_temporary_files_is_the_one_blamed():
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (10**5, 10**5))

    Path("wide.tflite").write_bytes(tiny.affine((1000, 100)))
    command = [sys.executable, "-m", "packcall", "run", "wide.tflite", "zeros", "--output=o.npz"]
    error = subprocess.run(command, capture_output=True, text=True, preexec_fn=limit).stderr
    assert f"{tempfile.gettempdir()}: File too large" in error
    assert "TMPDIR" in error


def test_a_name_that_is_not_utf_8_costs_a_sweep_no_row(on):
    Path("m.tflite").rename(f"{LATIN_1}.tflite")
    pictures.save(f"set/red/{LATIN_1}.png", 1)
    options = {"data": "set", "runs": 1, "results": "r.jsonl", "csv": "r.csv", "on": on}
    rows = packcall.sweep(f"{LATIN_1}.tflite", **options)
    assert rows[0].accuracy.metrics["top1"] == 3 / 4
    assert "caf" in json.loads(Path("r.jsonl").read_text())["accuracy"]["worst"][0]["sample"]
    assert packcall.sweep(f"{LATIN_1}.tflite", **options).ran == 0


@pytest.mark.slow
def test_boards_that_start_at_once_do_not_meet_a_half_imported_pillow():
    np.savez("set.npz", x=np.array([pictures.of_class(i, (4, 4)) for i in range(3)]), y=range(3))
    with packcall.rpc.Server(port=0) as one, packcall.rpc.Server(port=0) as two:
        boards = [f"--on=127.0.0.1:{each.port}" for each in (one, two)]
        command = ["-m", "packcall", "sweep", "m.tflite", "--data=set.npz", "--runs=1", "--json"]
        for _ in range(3):
            printed = subprocess.run(
                [sys.executable, *command, *boards], capture_output=True
            ).stdout
            rows = json.loads(printed)["results"]
            assert [each["accuracy"]["metrics"]["top1"] for each in rows] == [1, 1]


@pytest.mark.slow
def test_reports_from_threads_are_equal_and_leave_the_callers_style(on):
    matplotlib = pytest.importorskip("matplotlib", reason="needs the report extra")
    timed, before = packcall.bench("m.tflite", on=on), dict(matplotlib.rcParams)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda i: packcall.write_report(timed, f"{i}.html"), range(4)))
    assert len({each.read_text() for each in Path().glob("*.html")}) == 1
    assert dict(matplotlib.rcParams) == before


@pytest.mark.slow
def test_a_report_holds_no_absolute_path(on):
    pytest.importorskip("matplotlib", reason="needs the report extra")
    pictures.save("set/red/wrong.png", 1)
    Path("set/red/damaged.png").write_text("damaged")
    Path("names.txt").write_text("red\ngreen\nblue")
    model, data, labels = (Path(each).absolute() for each in ("m.tflite", "set", "names.txt"))
    packcall.evaluate(model, data, labels=labels, report="0.html", on=on)
    packcall.compare_outputs(model, model, data, bgr_b=True, report="1.html", on=on)
    packcall.bench(model, data / "red/0.png", like=model, report="2.html", on=on)
    packcall.sweep(model, data=data, labels=labels, runs=1, report="3.html", on=on)
    for page in Path().glob("*.html"):
        assert str(Path.cwd().parent) not in page.read_text()
