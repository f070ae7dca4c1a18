"""An input is never replaced, and another file only if packcall wrote it, or with --force."""

import os
from pathlib import Path

import numpy as np
import pytest

from modelgen import tiny
from support import pictures

pytestmark = pytest.mark.one_binding

BOX = np.zeros((1, 7, 21))
BOX[0, :5, 0] = 0.5, 0.5, 0.5, 0.5, 0.9
REPORT = pytest.mark.slow
# Each command that writes a file, with a name that its flag takes.
WRITERS = [
    ("sweep m.tflite --runs=1 --csv", "train.py"),
    ("compare m.tflite m.tflite set --disagreements", "notes.csv"),
    ("run m.tflite set/red/0.png --output", "mine.npz"),
    ("eval m.tflite set --save-predictions", "mine.npz"),
    ("run box.tflite set/red/0.png --draw", "mine.png"),
    ("run box.tflite set/red/0.png --draw", "mine.jpg"),
    ("run box.tflite set/red/0.png --draw", "mine.bmp"),
    ("recipe m.tflite --output", "mine.toml"),
    pytest.param("bench m.tflite --runs=1 --report", "index.html", marks=REPORT),
    pytest.param("doctor --self-test --report", "notes.md", marks=pytest.mark.slow),
]


@pytest.fixture(autouse=True)
def files(cli):
    Path("m.tflite").write_bytes(pictures.classifier())
    Path("box.tflite").write_bytes(tiny.fixed_outputs(BOX))
    pictures.class_folders()


def everything():
    return {each: each.read_bytes() for each in Path().rglob("*") if each.is_file()}


def refusal(cli, line):
    """No server has this port, so the refusal came before any work."""
    before = everything()
    message = cli(*line.split(), "--on=127.0.0.1:1", status=2).err
    assert everything() == before
    return " ".join(message.split())


@pytest.mark.parametrize(("line", "name"), WRITERS)
def test_only_our_own_file_is_replaced_without_force(cli, on, line, name):
    if name.endswith(".html"):
        pytest.importorskip("matplotlib", reason="needs the report extra")
    Path(name).write_text("someone's work")
    assert "Give another name, or --force" in refusal(cli, f"{line} {name}")
    cli(*line.split(), name, on, "--force")
    assert Path(name).read_bytes() != b"someone's work"
    Path(f"copy-{name}").write_bytes(Path(name).read_bytes())
    cli(*line.split(), f"copy-{name}", on)


@pytest.mark.parametrize(
    "line",
    [
        "sweep m.tflite --csv m.tflite",
        "sweep m.tflite --data set --csv set/red/0.png",
        "sweep m.tflite --csv link",
        "sweep m.tflite --csv hard",
        "compare m.tflite m.tflite set --disagreements set/blue/0.png",
        "run box.tflite image=set/red/0.png --draw set/red",
        "run box.tflite set --draw set",
        "run m.tflite arrays --output arrays/1/s.npz",
        "eval m.tflite arrays --save-predictions arrays/1/s.npz",
        "run m.tflite 0=arrays/1/s.npz --output ./arrays/1/s.npz",
        "eval m.tflite set --labels names.npz --save-predictions names.npz",
    ],
)
def test_an_input_is_not_replaced_even_with_force(cli, line):
    os.symlink("m.tflite", "link")
    os.link("m.tflite", "hard")
    Path("names.npz").write_text("red\ngreen\nblue\n")
    for index in range(3):
        Path(f"arrays/{index}").mkdir(parents=True)
        np.savez(f"arrays/{index}/s.npz", np.zeros((1, 8, 8, 3), np.uint8))
    assert "one of this command's inputs" in refusal(cli, f"{line} --force")


def test_a_folder_of_other_photos_is_not_drawn_over(cli):
    pictures.save("photos/0.png", 1)
    assert "not marked as a drawing" in refusal(cli, "run box.tflite set/red --draw photos")


def test_two_pictures_are_never_drawn_to_one_file(cli, on):
    for name in "in/a.tif", "in/a.tif.png":
        pictures.save(name, 0)
    cli("run", "box.tflite", "in", "--draw", "out", on)
    assert len(os.listdir("out")) == 2


@pytest.mark.parametrize(
    ("path", "why"),
    [
        ("missing/out.csv", "no folder missing"),
        ("set", "is a folder"),
        ("new/", "is a folder"),
        ("--json", "not a file's name"),
        ("r.jsonl --results r.jsonl", "has it"),
    ],
)
def test_a_path_that_would_fail_is_refused_before_any_work(cli, path, why):
    assert why in refusal(cli, f"sweep m.tflite --csv {path}")


def test_credentials_are_not_replaced_even_with_force(cli):
    cli("keygen", "lab.pem")
    assert "private key" in refusal(cli, "sweep m.tflite --csv lab.pem --force")
