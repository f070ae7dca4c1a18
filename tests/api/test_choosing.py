"""A sweep with accuracy, and the candidate that it names."""

import csv
from pathlib import Path

import msgspec
import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

import packcall
from modelgen import tiny
from packcall._eval._evaluator import Evaluator
from packcall.cli import main

pytestmark = [pytest.mark.one_binding, pytest.mark.usefixtures("files")]


@pytest.fixture
def files(here):
    for name, size in ("a", 8), ("b", 4):
        Path(f"{name}.tflite").write_bytes(tiny.mean_colour(size, size))
    for index in range(3):
        Path(f"set/{index}").mkdir(parents=True)
        Image.new("RGB", (8, 8), tuple(200 * np.eye(3, dtype=int)[index])).save(
            f"set/{index}/x.png"
        )


@pytest.fixture
def evaluated(monkeypatch):
    names, run = [], Evaluator.run

    def counted(self, *arguments):
        names.append(self.workload.file.facts.name)
        return run(self, *arguments)

    monkeypatch.setattr(Evaluator, "run", counted)
    return names


def top1(rows):
    return [round(row.accuracy.metrics["top1"], 2) for row in rows]


def test_accuracy_is_found_once_for_all_thread_counts_and_kept(on, evaluated):
    options = {"on": on, "runs": 1, "data": "set", "results": "r.jsonl"}
    options["for_"] = {"b.*": {"bgr": True}}
    rows = packcall.sweep("a.tflite", "b.tflite", threads=[1, 2], **options)
    assert (top1(rows), evaluated) == ([1, 1, 0.33, 0.33], ["a.tflite", "b.tflite"])
    assert "x.png" in rows[1].inputs[0].source
    rows = packcall.sweep("a.tflite", "b.tflite", threads=[1, 2, 3], **options)
    assert (top1(rows), rows.ran, len(evaluated)) == ([1, 1, 1, 0.33, 0.33, 0.33], 2, 2)
    Path("set/0/x.png").write_bytes(Path("set/1/x.png").read_bytes())
    assert top1(packcall.sweep("a.tflite", "b.tflite", **options))[0] == 0.67


def test_a_models_own_options_come_from_flags_or_a_file(on):
    Path("s.toml").write_text(
        'models = "*.tflite"\ndata = "set"\nruns = 1\nmin = { top1 = "90%" }\n'
        '[for."b.tflite"]\nbgr = true\nthreads = [1, 2]\n'
    )
    rows = packcall.sweep("s.toml", on=on)
    assert (top1(rows), rows.choice.rankings[0].best) == ([1, 0.33, 0.33], 0)
    own = ["a.tflite:bgr=true", "b.tflite:mean=0,0,255", "b.tflite:std=255"]
    assert top1(packcall.sweep("s.toml", on=on, for_=own)) == [0.33, 0.67]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"for_": "c.tflite:mean=0"}, "no model is called 'c.tflite'"),
        ({"for_": "a.tflite:meen=0"}, "Did you mean 'mean'"),
        ({"min": "top1=0.5"}, "--min needs --data"),
        ({"min": "miou=0.5", "data": "set"}, "no metric 'miou'. There are top1, top5"),
        ({"max_latency": "p50=3"}, "not one of median"),
        ({"max_memory": "1 GB"}, "a number of MiB"),
        ({"baseline": "c.tflite"}, "none is 'c.tflite'"),
        ({"redo": "all"}, "needs a --results file"),
    ],
)
def test_a_mistake_is_refused_before_any_work(options, message):
    with pytest.raises(ValueError, match=message):
        packcall.sweep("a.tflite", on="127.0.0.1:1", **options)


def test_cells_are_redone_and_the_new_rows_replace_the_old(on):
    options = {"on": on, "results": "r.jsonl", "runs": 1}  # So few runs bring a warning.
    first = packcall.sweep("a.tflite", "b.tflite", **options)
    clean = msgspec.structs.replace(first[0], warnings=[])
    Path("r.jsonl").write_bytes(b"".join(msgspec.json.encode(x) + b"\n" for x in (clean, first[1])))
    rows = packcall.sweep("a.tflite", "b.tflite", redo="warnings", **options)
    assert [row.redone for row in rows] == [False, True]
    assert list(packcall.load_results("r.jsonl")) == list(rows)
    assert packcall.sweep("a.tflite", "b.tflite", redo="all", **options).ran == 2
    assert len(packcall.load_results("r.jsonl")) == 2


@pytest.fixture
def stored(on):
    """Write a results file from rows of a name, a median, a top-1, memory and a board."""
    (usual,) = packcall.sweep("a.tflite", on=on, runs=1, data="set")

    def write(*rows, pooled=False):
        with open("r.jsonl", "wb") as file:
            for name, ms, accuracy, memory, board in rows:
                row = msgspec.json.decode(msgspec.json.encode(usual), type=type(usual))
                row.cell = msgspec.structs.replace(
                    row.cell, id=name + board, on="key", board=None if pooled else board
                )
                row.model.name, row.board.name, row.peak_rss_mb = name, board, memory
                row.latency_ms = msgspec.structs.replace(row.latency_ms, median=ms, p99=3 * ms)
                row.accuracy.metrics["top1"] = accuracy
                row.accuracy.intervals["top1"] = accuracy - 0.02, accuracy + 0.02
                file.write(msgspec.json.encode(row) + b"\n")

    return write


CANDIDATES = [
    ("small", 5, 0.70, 40, "pi"),
    ("poor", 12, 0.65, 40, "pi"),
    ("middle", 20, 0.85, 60, "pi"),
    ("large", 80, 0.86, 200, "pi"),
]


def choice(**options):
    return packcall.sweep(results="r.jsonl", **options).choice


@pytest.mark.parametrize(
    ("limits", "best", "said"),
    [
        ({}, 3, "Faster, and within its interval, is middle (20.0 ms, top-1 85.0%, 60 MiB)"),
        ({"max_latency": 33}, 2, "the most accurate within the limits is middle"),
        ({"max_latency": "p99=33"}, 0, "is small (15.0 ms"),
        ({"min": {"top1": 0.8}}, 2, "the fastest within the limits is middle"),
        ({"max_memory": 50}, 0, "is small"),
        ({"min": "top1=0.9"}, None, "nothing meets --min top1=0.9. Nearest is large"),
        ({"max_latency": 1}, None, "nothing meets --max-latency 1. Nearest is small"),
        ({"max_latency": 10, "min": "top1=0.8"}, None, "and --max-latency 10 at once"),
    ],
)
def test_the_best_within_the_limits(stored, limits, best, said):
    stored(*CANDIDATES)
    (ranking,) = choice(**limits).rankings
    assert (ranking.best, bool(choice(**limits))) == (best, best is not None)
    assert said in ranking.verdict
    assert [each.name for each in ranking.candidates if each.pareto] == ["small", "middle", "large"]


def test_boards_are_ranked_apart_or_else_it_is_said(stored):
    rows = ("a", 5, 0.7, 40, "pi"), ("b", 10, 0.8, 40, "coral")
    stored(*rows)
    assert [each.board for each in choice().rankings] == ["pi", "coral"]
    assert choice(baseline="a").warnings == ["The ratios on coral are to a baseline on pi."]
    stored(*rows, pooled=True)
    assert "different boards: pi, coral" in choice().warnings[0]


def test_the_command_shows_ratios_and_fails_if_nothing_will_do(stored):
    stored(*CANDIDATES)
    command = ["sweep", "--results=r.jsonl", "--baseline=middle", "--csv=t.csv"]
    done = CliRunner().invoke(main, [*command, "--max-latency=33"])
    assert done.exit_code == 0
    assert "large 80.0 ms 4.00 86.0% 84.0% to 88.0% *" in " ".join(done.output.split())
    with open("t.csv", encoding="utf-8-sig") as file:
        assert [row["pareto"] for row in csv.DictReader(file)] == ["1", "0", "1", "1"]
    assert CliRunner().invoke(main, [*command, "--max-latency=1"]).exit_code == 1


@pytest.mark.slow
def test_the_report_draws_the_front(stored):
    pytest.importorskip("matplotlib", reason="needs the report extra")
    stored(*CANDIDATES)
    packcall.sweep(results="r.jsonl", max_latency=33, report="out.html")
    page = Path("out.html").read_text("utf-8")
    assert "Accuracy against latency" in page
    assert "within the limits is middle" in page


def test_the_choice_says_which_version_of_a_model_it_means(on):
    options = {"on": on, "runs": 1, "data": "set", "results": "r.jsonl"}
    (old,) = packcall.sweep("a.tflite", **options)
    Path("b.tflite").replace("a.tflite")
    (new,) = packcall.sweep("a.tflite", **options)
    (ranking,) = choice().rankings
    versions = {each.row: each.name.split(", ")[1] for each in ranking.candidates}
    assert versions == {0: old.model.sha256[:8], 1: new.model.sha256[:8]}
