"""Every command's options and --help follow the same rules."""

import re
import subprocess
import sysconfig
from collections import defaultdict
from pathlib import Path

import click
import pytest

from modelgen import tiny
from packcall.cli import main
from support.manual import commands_in, parse

pytestmark = pytest.mark.one_binding

MODELS = {"bench": 1, "recipe": 1, "sweep": 1, "run": 2, "eval": 2, "compare": 2, "quantize": 2}
NAMES = main.list_commands(None)


def options_of(name):
    return [each for each in main.get_command(None, name).params if isinstance(each, click.Option)]


@pytest.mark.parametrize("name", NAMES)
def test_help_has_an_example_that_parses(cli, name):
    assert f"\n  {name} " in cli("--help").out
    assert cli(name, "-h").out == cli(name, "--help").out
    examples = main.get_command(None, name).help.partition("Example")[2]
    assert f"packcall {name} " in examples
    for line in commands_in(examples):
        if line.startswith("packcall "):
            parse(line)


@pytest.mark.parametrize("name", NAMES)
def test_each_option_is_explained_in_the_same_style(name):
    for option in options_of(name):
        assert all(re.fullmatch("--[a-z]+(-[a-z0-9]+)*", flag) for flag in option.opts), option
        assert re.fullmatch(r"[A-Z].*\.", option.help or ""), option
        assert option.is_flag or option.metavar or isinstance(option.type, click.Choice), option


def test_a_flag_takes_the_same_kind_of_value_everywhere():
    """A sweep takes a list where the others take one, so only the first word counts."""
    kinds = defaultdict(dict)
    for name in NAMES:
        for option in options_of(name):
            kind = (option.metavar or "").replace("cpu|gpu[:N]|edge_tpu", "TARGET")
            kinds[option.opts[0]][name] = option.is_flag, re.match(r"\w*", kind)[0]
    assert {flag: uses for flag, uses in kinds.items() if len(set(uses.values())) > 1} == {}


@pytest.mark.parametrize("name", sorted(set(NAMES) - {"completion", "config", "keygen"}))
def test_each_command_with_a_result_has_json(name):
    assert ["--json"] in [option.opts for option in options_of(name)]


@pytest.mark.parametrize("name", NAMES)
def test_bad_usage_has_status_2_and_points_to_help(cli, name):
    out, err = cli(name, "--nonsense", status=2)
    assert not out
    assert f"Try 'packcall {name} -" in err


@pytest.mark.parametrize("name", NAMES)
def test_a_time_is_refused_under_its_own_flag(cli, name):
    for each in "m.tflite", "n.tflite":
        Path(each).write_bytes(tiny.affine())
    for option in options_of(name):
        for value in ["soon", "-1", "nan"] * (option.metavar == "SECONDS"):
            arguments = ["m.tflite", "n.tflite"][: MODELS.get(name, 0)]
            error = cli(name, *arguments, option.opts[0], value, status=2).err
            assert option.opts[0] in error.partition("Error:")[2]


def test_the_commands_are_grouped_by_job(cli):
    assert re.search(r"Set up a board:\n  deploy .*\n  doctor ", cli("--help").out)


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("sw", "sweep"),
        ("eval --label-o", "--label-offset"),
        ("run --resize l", "letterbox"),
        ("compare m", "files"),
        ("sweep --data v", "files"),
    ],
)
def test_bash_completes(cli, typed, offered):
    script = f"""{cli("completion", "bash").out}
        compopt() {{ echo files; }}
        COMP_WORDS=(packcall {typed}) COMP_CWORD={len(typed.split())}
        PATH={sysconfig.get_path("scripts")}:$PATH
        _packcall_completion packcall
        echo ${{COMPREPLY[@]}}"""
    assert subprocess.check_output(["bash", "-c", script], text=True).split() == [offered]
