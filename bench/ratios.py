"""Figures, how two things are timed against each other, and what counts as a regression."""

import dataclasses
import statistics
import timeit
from typing import Optional

ROUND_SECONDS = 0.01
LEAST_ROUNDS, MOST_ROUNDS = 9, 150


class Measured:
    """A callable that returns its own duration in seconds, as only part of it should count."""

    def __init__(self, function):
        self.function = function

    def timeit(self, number):
        return sum(self.function() for _ in range(number))


class Side:
    """One side of a comparison, run in rounds that are long enough for the clock."""

    def __init__(self, subject):
        self.timer = subject if hasattr(subject, "timeit") else timeit.Timer(subject)
        self.number, self.samples = 1, []

    def calibrate(self):
        """Warm up, choose the calls per round, and return how long a round takes."""
        self.timer.timeit(1)
        while (seconds := timeit.timeit(self.run, number=1)) < ROUND_SECONDS:
            self.number *= 2
        self.samples.clear()
        return seconds

    def run(self):
        self.samples.append(self.timer.timeit(self.number) / self.number)


def rounds_for(sides, seconds):
    affordable = int(seconds / sum(side.calibrate() for side in sides))
    return max(LEAST_ROUNDS, min(MOST_ROUNDS, affordable))


def median_ratio(ours, peer):
    """Neighbouring rounds share the machine's mood, so each pair is divided first."""
    return statistics.median(a / b for a, b in zip(ours.samples, peer.samples))


def duration(seconds):
    scale, unit = next(
        (
            (scale, unit)
            for scale, unit in [(1, "s"), (1e3, "ms"), (1e6, "us")]
            if seconds * scale >= 1
        ),
        (1e9, "ns"),
    )
    return f"{seconds * scale:.3g} {unit}"


@dataclasses.dataclass
class Figure:
    name: str
    value: float
    unit: str
    at_most: Optional[float] = None
    at_least: Optional[float] = None
    detail: str = ""

    def target(self):
        if self.at_most is not None:
            return f"at most {self.at_most:g}" + (", MISSED" if self.value > self.at_most else "")
        if self.at_least is not None:
            return f"at least {self.at_least:g}" + (
                ", MISSED" if self.value < self.at_least else ""
            )
        return ""

    def regressed_from(self, saved, tolerance):
        """Only a figure that has a target has a direction in which it is worse."""
        if self.at_most is not None and not self.unit.startswith("x "):
            # Near zero, as a deviation or a growth should be, all change is noise.
            return self.value > max(self.at_most, saved.value * (1 + tolerance))
        if self.at_most is not None:
            return self.value > saved.value + tolerance * max(saved.value, self.at_most / 2)
        return self.at_least is not None and self.value < saved.value * (1 - tolerance)
