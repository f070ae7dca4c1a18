"""Small labelled sets, whose class is the colour that `classifier` finds strongest."""

from pathlib import Path

import numpy as np
from PIL import Image

from modelgen import tiny
from support.metadata import with_file

COLOURS = "red", "green", "blue"


def classifier():
    return with_file(tiny.mean_colour(), "labels.txt", "\n".join(COLOURS))


def of_class(index, size=(8, 8)):
    return Image.new("RGB", size, tuple(200 * np.eye(3, dtype=int)[index]))


def save(path, index, size=(8, 8)):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    of_class(index, size).save(path)


def class_folders(root="set", each=1, names=COLOURS):
    for index, name in enumerate(names):
        for number in range(each):
            save(f"{root}/{name}/{number}.png", index)
