"""A simulated detector, on pictures whose classes have a long tail as COCO's do."""

import numpy as np

from packcall._data._objects import Objects
from packcall._tasks._coco import AveragePrecision, box_overlaps

SIZE = 640, 480


def pictures(count, classes=80, skill=1.0, seed=0):
    """Return the detections and the truth of each picture."""
    rng = np.random.default_rng(seed)
    shares = 1 / np.arange(1, classes + 1)
    ease = rng.uniform(0.5, 1.5, classes) * skill
    return [_picture(rng, shares / shares.sum(), ease) for _ in range(count)]


def _boxes(rng, count):
    starts = rng.uniform(0, 300, (count, 2))
    return np.hstack([starts, starts + rng.uniform(30, 150, (count, 2))])


def _picture(rng, shares, ease):
    kinds = rng.choice(len(shares), 3, p=shares)
    classes = rng.choice(kinds, rng.geometric(1 / 7))
    boxes, no = _boxes(rng, len(classes)), np.zeros(len(classes), bool)
    truth = Objects(SIZE, boxes, classes, np.ones(len(classes)), is_crowd=no, is_ignored=no)
    quality = rng.beta(2 * ease[classes] * rng.uniform(0.5, 1.5), 2)
    near = boxes + rng.normal(0, 12, boxes.shape) * (1 - quality[:, None])
    scores = np.append(quality, rng.beta(1, 6, 30))
    order = np.argsort(-scores)
    said = np.append(classes, rng.choice(len(shares), 30, p=shares))
    found = Objects(SIZE, np.vstack([near, _boxes(rng, 30)]), said, scores).take(order)
    return found, truth


def tally_of(some):
    tally = AveragePrecision(100)
    for found, truth in some:
        tally.add(found, truth, box_overlaps(found, truth), truth.is_ignored)
    return tally
