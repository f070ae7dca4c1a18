import html
import json
import os
import re
import shutil
import subprocess
import sys
import tracemalloc
from pathlib import Path

import msgspec
import numpy as np
import pytest
from msgspec.structs import replace
from PIL import Image

import packcall
from modelgen import tiny
from packcall._report import _digest
from packcall.results._benchmark import (
    Benchmark,
    Cause,
    Cell,
    Failure,
    OperatorTime,
    Profile,
    TypeTime,
)
from packcall.runtime._measure._conditions import Clock, Conditions, Reading
from packcall.runtime._measure._timing import Latency

pytestmark = [pytest.mark.one_binding, pytest.mark.slow]
pytest.importorskip("matplotlib", reason="needs the report extra")

ODD = "</text><img src=x>&amp;\"'$\\frac{$ 模型 שלום"

# Around the page, which runs no script itself. A frame can be narrower than Chromium's window.
PROBE = """<!doctype html><meta charset="utf-8"><body style="margin:0"><pre hidden></pre>
<iframe src="out.html" style="border:0;width:1000px;height:1500px"></iframe>
<iframe src="out.html" style="border:0;width:360px;height:1500px"></iframe>
<script>onload = () => document.querySelector("pre").textContent = JSON.stringify(
  [frames[0], frames[1]].map(({document: page}) => {
    const all = (selector) => [...page.querySelectorAll(selector)];
    const shown = (selector) => all(selector).filter(each => each.getBoundingClientRect().width);
    return {
      title: page.title,
      overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
      active: all("script, img, iframe, object, [src], [onerror]").length,
      links: all("*").flatMap(each => [...each.attributes])
        .filter(each => each.localName == "href").map(each => each.value),
      cells: all("td").map(each => each.textContent),
      plots: shown("svg").map(each => each.getAttribute("aria-label")),
      labels: shown("svg text").map(each => each.textContent),
      leastText: Math.min(...shown("svg text").map(each => each.getBoundingClientRect().height)),
    };
  }))</script>"""


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m.tflite").write_bytes(tiny.affine())


@pytest.fixture(scope="module")
def real(on, tmp_path_factory):
    path = tmp_path_factory.mktemp("real") / "m.tflite"
    path.write_bytes(tiny.affine())
    command = [sys.executable, "-m", "packcall", "bench", path, on, "--json"]
    printed = subprocess.run(command, capture_output=True, check=True).stdout
    return replace(msgspec.json.decode(printed, type=Benchmark), warnings=[])


def like(real, samples=(1.0, 2.0), model="m.tflite", board="pi", **others):
    return replace(
        real,
        samples_ms=list(samples),
        latency_ms=Latency.of(samples),
        model=replace(real.model, name=model),
        board=replace(real.board, name=board),
        **others,
    )


def failure(real, message, board="pi"):
    cell = Cell("id", "coral", None, "edge_tpu", 1)
    return Failure(cell=cell, model=real.model, error=Cause("Crash", message), board_name=board)


def written(rows):
    packcall.write_report(rows, "out.html")
    return text_of("out.html")


def digest_of(rows):
    return _digest.Digest([("", rows)])


def text_of(path):
    page = Path(path).read_text("utf-8").partition("<body>")[2]
    return html.unescape(re.sub(r"(<[^>]*>|\s)+", " ", page))


def in_chromium(folder):
    """What the page is at a desk's width and at a phone's, and a screenshot of both."""
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        pytest.skip("needs chromium on PATH")
    (folder / "probe.html").write_text(PROBE)
    flags = """--headless --disable-gpu --disable-quic --no-first-run --disable-sync --dump-dom
        --disable-background-networking --disable-component-update --allow-file-access-from-files
        --window-size=1400,1500 --enable-logging=stderr"""
    command = [chromium, *flags.split(), *["--no-sandbox"] * (os.geteuid() == 0)]
    command += [f"--user-data-dir={folder / 'profile'}", f"--screenshot={folder / 'shot.png'}"]
    command.append((folder / "probe.html").as_uri())
    done = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=50, check=True)
    assert ":CONSOLE" not in done.stderr  # Where a refused fetch or a bad SVG would be told.
    views = json.loads(html.unescape(re.search(r"<pre[^>]*>(.*?)</pre>", done.stdout, re.S)[1]))
    return views, np.asarray(Image.open(folder / "shot.png").convert("RGB"))


@pytest.mark.filterwarnings("error::UserWarning")
def test_in_a_browser_plots_are_drawn_names_are_text_and_a_phone_fits(real, tmp_path):
    profile = Profile(1, 1.0, [TypeTime(ODD, 1, 1, 1)], [OperatorTime(0, ODD, ODD, True, 1, 1)])
    rows = [
        like(real, model=ODD, profile=profile, warnings=[ODD]),
        like(real, [30, 90], model="a\udcff\0", profile=profile),
        like(real, [2.5], model="x" * 5000),
        failure(real, ODD + "y" * 500, board=ODD),
    ]
    packcall.write_report(rows, "out.html", ODD)
    assert not re.search(r"https?:|url\((?!#)|@import", Path("out.html").read_text("utf-8"))
    views, shot = in_chromium(tmp_path)
    for view in views:
        assert (view["title"], view["overflow"], view["active"]) == (ODD, 0, 0)
        assert all(link.startswith(("#", "data:")) for link in view["links"])
        assert {ODD, "a\\udcff\\x00"} <= set(view["cells"])
        assert {f"#1 {ODD}", "#3 a\\udcff\\x00"} <= set(view["labels"])
        each = ["Histogram of latency", "Latency over time"]
        assert view["plots"] == ["Latency of each result", *each * 3]
        assert view["leastText"] >= 9
    for half in (shot[:, :1000], shot[:, 1000:]):
        assert (half == (0xC2, 0x57, 0x0C)).all(axis=2).sum() > 20  # The medians' marks.


@pytest.mark.native
def test_bench_writes_a_page_and_its_json_is_still_alone(cli, on):
    result = cli.json("bench", "m.tflite", on, "--runs=7", "--profile", "--report=out.html")
    text = text_of("out.html")
    for part in ("Latency distribution", "Latency over time", "Operator profile", "Conditions"):
        assert part in text
    assert result["warnings"][0] in text
    assert result["profile"]["types"][0]["type"] in text
    assert sorted(os.listdir()) == ["m.tflite", "out.html"]


def test_a_closed_pipe_does_not_cost_the_page_nor_does_a_matplotlibrc(spawn, on):
    Path("matplotlibrc").write_text("text.usetex: True\nsvg.fonttype: path\n")
    process = spawn("bench", "m.tflite", on, "--report=out.html")
    process.stdout.close()
    process.wait()
    assert "latency (ms)" in text_of("out.html")


def test_a_missing_extra_is_named_before_any_work(cli, on, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "`report` extra" in cli.error("bench", "m.tflite", on, "--report=out.html")


def test_a_failed_write_keeps_the_result_and_the_old_page(cli, on, monkeypatch):
    Path("out.html").write_text("old")

    def full(*_, **__):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Path, "write_text", full)
    out, err = cli("bench", "m.tflite", on, "--json", "--report=out.html", "--force", status=1)
    assert json.loads(out)["samples_ms"]
    assert "out.html could not be written: No space left" in err
    assert (Path("out.html").read_text(), len(os.listdir())) == ("old", 2)


def test_a_million_samples_make_a_small_page_that_shows_throttling(real):
    samples = np.random.default_rng(0).normal(5, 0.1, 10**6) + 2 * (np.arange(10**6) >= 600_000)
    samples[7] = 900
    result = like(real, samples.tolist())
    medians = digest_of([result]).plotted[0].course.medians
    assert medians[[0, 80, 100, -1]] == pytest.approx([5, 5, 7, 7], abs=0.01)
    assert written([result]).count("Runs off the scale: 1, up to 900 ms") == 2
    assert os.path.getsize("out.html") < 100_000


def test_a_large_sweep_is_bounded_and_says_what_it_left_out(real, monkeypatch):
    monkeypatch.setattr(_digest, "MAX_PLOTTED", 3)

    def rows():
        for i in range(2100):
            yield like(real, [i + 2], board=f"pi{i}", warnings=[f"It waited {i}% of the time."])
        yield like(real, [3000, 3000, 9000], board="hot", warnings=["It was throttled."])
        yield like(real, [5000], model="slow.tflite")
        yield from (failure(real, f"died after {i} s") for i in range(30))

    text = written(list(rows()))
    assert "2,102 results. The lowest median is 2.00 ms" in text
    assert "30 cells failed" in text
    assert "3 of the 2,102 results are plotted" in text
    for left in ("102 more results", "2,080 more of this", "10 more of this", "2,002 more boards"):
        assert f"Left out: {left}" in text
    for kept in ("It was throttled.", "m.tflite, hot, cpu", "slow.tflite, pi, cpu"):
        assert kept in text
    assert os.path.getsize("out.html") < 1_000_000


def test_the_fastest_models_are_plotted_however_late_they_arrive(real):
    digest = digest_of([like(real, [ms], model=f"m{ms}") for ms in range(60, 0, -1)])
    assert [each.entry.median_ms for each in digest.plotted] == [*range(1, 13), *range(57, 61)]


def test_samples_are_not_kept():
    packcall.sweep("m.tflite", runs=1, results="r.jsonl")
    row = json.loads(Path("r.jsonl").read_text()) | {"samples_ms": [1.0] * 20_000}
    lines = (json.dumps(row | {"cell": row["cell"] | {"id": str(i)}}) for i in range(30))
    Path("r.jsonl").write_text("\n".join(lines))
    tracemalloc.start()
    try:
        digest = digest_of(packcall.load_results("r.jsonl"))
        kept = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert digest.results == 30
    assert kept < 1_000_000  # The samples alone would take 4.8 MB.


def test_like_results_are_told_apart_and_conditions_are_ranges(real):
    before = Reading([Clock(governor="ondemand", mhz=1500)], temperature_c=50)
    after = Reading([Clock(mhz=600)], temperature_c=84, flags=["under_voltage"])
    one = like(real, conditions=Conditions(before=before, after=after), engine="native")
    two = like(real, [3], engine="interpreter")
    text = written([one, two])
    assert "#2 m.tflite, pi, cpu, 1 thread, interpreter" in text
    assert "under voltage 600 to 1500 50 to 84 ondemand" in text


@pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")
def test_zero_equal_and_absent_samples_are_drawn_or_passed_over(real):
    rows = [like(real, [0.0] * 30), like(real, [4.0] * 500), replace(real, samples_ms=[])]
    assert "2 of the 3 results are plotted" in written(rows)


def test_a_page_may_have_only_failures(real):
    text = written([failure(real, "died of SIGSEGV")])
    assert "Crash: died of SIGSEGV m.tflite, pi, edge_tpu, 1 thread" in text
