"""`packcall demo`. tests/test_manual.py runs the manual's commands on its files."""

from pathlib import Path

import pytest

import packcall

pytestmark = [pytest.mark.one_binding, pytest.mark.native]


@pytest.mark.slow
def test_three_models_are_trained_and_the_middle_one_is_best(cli, on):
    printed = cli("demo", "my demo", on).out
    assert "cd 'my demo'" in printed
    assert "the fastest within the limits is medium.tflite" in printed
    models = [f"my demo/{each}.tflite" for each in ("small", "medium", "large")]
    small, medium, large = (packcall.evaluate(x, "my demo/val").metrics["top1"] for x in models)
    assert 0.6 < small < 0.9 < medium < large
    cli("demo", "my demo", on)  # Its own files may be replaced.


def test_a_users_model_is_not_replaced(cli):
    Path("small.tflite").write_text("mine")
    assert "--force" in cli("demo", ".", status=2).err
    assert [each.read_text() for each in Path().iterdir()] == ["mine"]
