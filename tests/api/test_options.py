"""Each option is declared once, and everything else about it follows from that."""

import inspect
from pathlib import Path

import pytest

import packcall
from modelgen import tiny
from packcall import _options
from packcall._options._declaring import options_of
from packcall.cli import main
from support import pictures

pytestmark = [pytest.mark.one_binding, pytest.mark.usefixtures("here")]

OF_A_MODEL = options_of(_options.Load, _options.Preprocess)


def flags_of(command):
    return {each.name for each in main.get_command(None, command).params}


@pytest.mark.parametrize("command", ["run", "bench", "eval", "recipe", "sweep", "compare"])
def test_every_command_that_feeds_a_model_takes_all_of_its_options(command):
    twins = {f"{name}_b" for name in OF_A_MODEL} if command == "compare" else set()
    assert flags_of(command) >= {*OF_A_MODEL, *twins}


def test_help_shows_each_keyword_with_its_default():
    assert inspect.signature(packcall.bench).parameters["runs"].default == 100
    assert "threads: Run the model on this many CPU threads." in packcall.evaluate.__doc__


def test_a_row_records_its_options_and_those_that_differ_are_shown(on):
    Path("m.tflite").write_bytes(tiny.mean_colour())
    pictures.save("a.png", 0)
    Path("s.toml").write_text("model = 'm.tflite'\ninput = 'a.png'\nruns = 1\ncrop = '50%'\n")
    (row,) = packcall.sweep("s.toml", results="r.jsonl", on=on)
    assert row.options == {"crop": 0.5, "runs": 1, "input": ["a.png"]}
    assert packcall.sweep("s.toml", filter="nearest", results="r.jsonl", on=on).ran == 1
    table = str(packcall.load_results("r.jsonl"))
    assert (table.count("filter nearest"), "runs 1" in table) == (1, False)


def test_each_result_names_the_build_at_both_ends(on):
    model, picture = tiny.mean_colour(), pictures.of_class(0)
    for result in packcall.run(model, picture, on=on), packcall.bench(model, runs=1, on=on):
        ours, theirs = result.to_dict()["builds"].values()
        assert ours == theirs
        assert ours.startswith(f"{packcall.__version__}+")
