"""Records each benchmark's figure, prints the table, and compares it with a saved run."""

import dataclasses
import json
import statistics
from pathlib import Path

import pytest
from rich.console import Console
from rich.table import Table

from ratios import Figure, Side, duration, median_ratio, rounds_for
from support.fixtures import build_library, real_models, testing_library  # noqa: F401

FIGURES = []
SAVED = {}


def pytest_addoption(parser):
    parser.addoption("--against", type=Path, help="a run that was saved with --benchmark-json")
    parser.addoption("--tolerance", type=float, default=0.2, help="how much worse is a regression")


def pytest_configure(config):
    if path := config.getoption("against"):
        try:
            figures = [Figure(**fields) for fields in json.loads(path.read_bytes())["figures"]]
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise pytest.UsageError(f"{path} is not a saved run: {error}") from None
        SAVED.update({(each.name, each.unit): each for each in figures})


@pytest.fixture(scope="session")
def quick(request):
    """Whether this run only checks that the benchmarks work."""
    return request.config.getoption("benchmark_disable")


@pytest.fixture
def figure(request, quick):
    def record(name, value, unit, at_most=None, at_least=None, detail=""):
        now = Figure(name, float(value), unit, at_most, at_least, detail)
        if quick:
            return
        FIGURES.append(now)
        saved = SAVED.get((name, unit))
        if saved and now.regressed_from(saved, request.config.getoption("tolerance")):
            pytest.fail(f"{name} went from {saved.value:.3g} to {value:.3g} {unit}", pytrace=False)

    return record


@pytest.fixture
def ratio(benchmark, figure, quick):
    """Time `ours` and `peer` in alternate rounds. Each is a callable, a Timer or a Measured.

    Like pytest-benchmark's own fixture, this serves one measurement in each test.
    """

    def compare(name, ours, peer, *, peer_name, at_most=None, at_least=None, seconds=3):
        sides = Side(ours), Side(peer)
        benchmark.pedantic(
            sides[0].run, setup=sides[1].run, rounds=1 if quick else rounds_for(sides, seconds)
        )
        detail = " / ".join(duration(statistics.median(side.samples)) for side in sides)
        value = median_ratio(*sides)
        figure(name, value, f"x {peer_name}", at_most, at_least, detail)
        return value

    return compare


def pytest_benchmark_update_json(output_json):
    output_json["figures"] = [dataclasses.asdict(each) for each in FIGURES]


def pytest_terminal_summary(terminalreporter):
    if not FIGURES:
        return
    table = Table("", "Measured", "Target", "Ours / peer", *(["Saved"] if SAVED else []), box=None)
    for each in FIGURES:
        saved = SAVED.get((each.name, each.unit))
        before = [f"{saved.value:.3g}"] if saved else []
        table.add_row(
            each.name, f"{each.value:.3g} {each.unit}", each.target(), each.detail, *before
        )
    console = Console(width=160, markup=False)
    with console.capture() as captured:
        console.print(table)
    terminalreporter.section("figures")
    terminalreporter.write(captured.get())
