"""docs/models.md: its examples run, and it names all that is public."""

import re
from pathlib import Path

import pytest

from modelgen import tiny
from packcall.runtime import tflite

PAGE = (Path(__file__).parents[3] / "docs" / "models.md").read_text()


@pytest.mark.native
def test_the_python_examples_run(saved, monkeypatch):
    monkeypatch.chdir(saved(tiny.identity((1, 4), "uint8", scale=0.5, zero_point=3)).parent)
    examples = re.findall(r"```python\n(.*?)```", PAGE, re.S)
    assert examples
    exec("\n".join(examples), {})


def test_every_public_name_is_documented():
    documented = set(re.findall(r"\w+", " ".join(re.findall(r"`+([^`]+)`+", PAGE))))
    classes = [each for each in vars(tflite).values() if isinstance(each, type)]
    owners = [tflite, tflite.create(tiny.affine()), *classes]
    public = {name for owner in owners for name in vars(owner) if not name.startswith("_")}
    assert public - documented == set()
