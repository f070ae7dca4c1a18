"""How far one output of B is from A's, over all the cases."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from packcall._compare._sides import aligned, alike
from packcall._data._arrays import real_values
from packcall._heads._classes import row_of
from packcall._inference import Inference
from packcall._options import OutputLimits as Limits
from packcall._tasks._task import Task
from packcall.results._comparison import CaseDifference, Difference, TaskAgreement
from packcall.runtime import TensorInfo

if TYPE_CHECKING:
    from numpy.typing import NDArray

MIN_AGREEMENT = 0.9

_WORST = 5
_FLOAT_SHARE, _QUANTISED_SHARE = 0.01, 0.05
_STEPS = 2.01  # Two steps, and what dequantising rounds.


class Tally:
    """The differences in one output.

    Attributes:
        may_hold_boxes: Whether the output may be a table of boxes and scores, in an unknown layout.
        cuts: Where one number passes from the first class to the second. A probability does at
            0.5, and a logit at 0. If it may be either, the two models must agree at both.
    """

    def __init__(self, a: TensorInfo, b: TensorInfo, two_classes: bool) -> None:
        self._a, self._b = a, b
        self.cuts = [0.5, 0.0] if two_classes else []
        self.may_hold_boxes = False
        self._score_gap = 0.0
        self.class_count = 0
        self._name = a.signature_name or a.name
        self._worst: list[CaseDifference] = []
        self._cosines: list[float] = []
        self._agreements: list[bool] = []
        self._classes: set[int] = set()  # That A chose.
        self._faults = self._size = 0
        self._largest = self._total = self._peak = 0.0

    def add(self, case: str, ours: NDArray[Any], theirs: NDArray[Any]) -> None:
        found = self._measure(case, ours, theirs)
        self._faults += bool(found.fault)
        if (scores := self._scores(ours)) is not None:
            self.class_count = max(scores.size, 2)
            self._agreements.append(found.top1 is not None and found.top1[0] == found.top1[1])
        if found.top1:
            self._classes.add(found.top1[0])
        if found.max_diff:
            self._worst = sorted([*self._worst, found], key=lambda each: -each.max_diff)[:_WORST]

    def _measure(self, case: str, ours: NDArray[Any], theirs: NDArray[Any]) -> CaseDifference:
        if not alike(theirs.shape, ours.shape):
            fault = f"shapes {list(ours.shape)} and {list(theirs.shape)}"
            return CaseDifference(case, math.inf, fault=fault)
        a = real_values(self._a, ours).astype(np.float64).ravel()
        b = real_values(self._b, aligned(theirs, ours.shape)).astype(np.float64).ravel()
        if sides := [name for name, x in (("A", a), ("B", b)) if np.isnan(x).any()]:
            return CaseDifference(case, math.inf, fault=f"NaN from {' and '.join(sides)}")
        finite = np.isfinite(a) & np.isfinite(b)
        if (a != b)[~finite].any():
            return CaseDifference(case, math.inf, fault="infinity on one side")
        if self.may_hold_boxes and _holds_tables(ours) and finite.all():
            tables = (each.reshape(-1, *ours.shape[-2:]) for each in (a, b))
            self._score_gap = max(self._score_gap, *map(_score_gap, *tables))
        top1 = None
        if self._scores(ours) is not None:
            both = [(int(a[0] > cut), int(b[0] > cut)) for cut in self.cuts if a.size == 1]
            top1 = max(both, key=lambda x: x[0] != x[1], default=(int(a.argmax()), int(b.argmax())))
        a, b = a[finite], b[finite]
        gaps = np.abs(a - b)
        largest = float(gaps.max(initial=0))
        self._largest = max(self._largest, largest)
        self._peak = max(self._peak, float(np.abs(a).max(initial=0)))
        self._total += float(gaps.sum())
        self._size += gaps.size
        self._cosines.append(cosine(a, b))
        return CaseDifference(case, largest, self._cosines[-1], top1)

    def _scores(self, array: NDArray[Any]) -> NDArray[np.float64] | None:
        """Return A's output as class scores, if it can be read so."""
        row = row_of(self._a, array)
        return row if row is not None and (row.size > 1 or self.cuts) else None

    def failure_among_scores(self, limits: Limits, quantised: bool) -> str | None:
        """A share of the largest coordinate would let any score pass, so scores have their own."""
        allowed = max(_share(quantised), *(_STEPS * each.scale for each in (self._a, self._b)))
        if limits != Limits() or self._score_gap <= allowed:
            return None
        return (
            f"Output {self._name!r} has columns of scores beside larger numbers. They differ by up "
            f"to {self._score_gap:.4g}, and the default --tolerance allows {allowed:.4g}."
        )

    def result(self, limits: Limits, quantised: bool) -> Difference:
        cosines, agreements = self._cosines, self._agreements
        return Difference(
            name=self._name,
            max_diff=self._largest if cosines else None,
            mean_diff=self._total / max(self._size, 1) if cosines else None,
            min_cosine=min(cosines, default=None),
            mean_cosine=sum(cosines) / len(cosines) if cosines else None,
            top1_agreement=sum(agreements) / len(agreements) if agreements else None,
            tolerance=self._tolerance(limits, quantised),
            faults=self._faults,
            worst=self._worst,
        )

    def warning(self, limits: Limits) -> str | None:
        """Say why meeting --min-top1 may say little of this output."""
        if limits.min_top1 is None:
            return None
        if len(self._classes) == 1 and len(self._agreements) > 1:
            return (
                f"A's best class in output {self._name!r} is {min(self._classes)} for every input, "
                "so --min-top1 tests little. Use inputs of several classes, or add --tolerance."
            )
        if not self._agreements and dataclasses.replace(limits, min_top1=None) == Limits():
            return (
                f"No limit applies to output {self._name!r}, as it is not a row of class scores. "
                "Add --tolerance or --min-cosine."
            )
        return None

    def _tolerance(self, limits: Limits, quantised: bool) -> float | None:
        if given := limits.tolerance:
            return given.amount * (self._peak if given.relative else 1)
        if limits != Limits():
            return None
        infos = self._a, self._b
        if all(info.dtype.kind != "f" and not info.scale for info in infos):
            return 0.0  # Indices and counts.
        return max(_share(quantised) * self._peak, *(_STEPS * info.scale for info in infos))


def _share(quantised: bool) -> float:
    return _QUANTISED_SHARE if quantised else _FLOAT_SHARE


def _holds_tables(array: NDArray[Any]) -> bool:
    """Return whether an array is a table or a batch of them, apart from any axes of size 1."""
    return array.ndim >= 2 and array.size > 0 and math.prod(array.shape[1:-2]) == 1


def _score_gap(a: NDArray[Any], b: NDArray[Any]) -> float:
    """Return the largest difference in the columns that lie from 0 to 1, if others hold pixels."""
    a, b = (x if x.shape[0] >= x.shape[1] else x.T for x in (a, b))
    is_score = ((a >= 0) & (a <= 1)).all(axis=0)
    return float(np.abs(a - b)[:, is_score].max(initial=0)) if a.max(initial=0) > 2 else 0


def cosine(a: NDArray[np.float64], b: NDArray[np.float64]) -> float:
    if np.array_equal(a, b):
        return 1.0
    if not (a.any() and b.any()):
        return 0.0
    a, b = a / np.abs(a).max(), b / np.abs(b).max()  # Or else the squares may overflow.
    return float(np.clip(a @ b / (np.linalg.norm(a) * np.linalg.norm(b)), -1, 1))


def failures(found: Difference, limits: Limits) -> Iterator[str]:
    name = f"Output {found.name!r}"
    if found.faults:
        first = found.worst[0]
        more = f", and faults for {found.faults - 1} more" if found.faults > 1 else ""
        yield f"{name} has {first.fault} for {first.input}{more}."
    if found.tolerance is not None and (found.max_diff or 0) > found.tolerance:
        limit = "--tolerance" if limits.tolerance else "the default --tolerance"
        yield (
            f"{name} differs by up to {found.max_diff:.4g}, and {limit} allows "
            f"{found.tolerance:.4g}."
        )
    if _below(found.min_cosine, limits.min_cosine):
        yield (
            f"{name} has a cosine similarity as low as {found.min_cosine:.6g}, and --min-cosine "
            f"is {limits.min_cosine:g}."
        )
    if _below(found.top1_agreement, limits.min_top1):
        yield (
            f"{name} has the same best class for {_percent(found.top1_agreement)} of the inputs, "
            f"and --min-top1 is {_percent(limits.min_top1)}."
        )


def _percent(share: float | None) -> str:
    """With enough digits that 2 in 3 is seen to be less than 66.7%."""
    return f"{(share or 0) * 100:.5g}%"


def _below(value: float | None, limit: float | None) -> bool:
    return value is not None and limit is not None and value < limit


class TaskTally:
    """Compares what two models found, where their values say little: boxes, masks, keypoints."""

    def __init__(self, a: Task, b: Task, write: Callable[[Sequence[str]], None]) -> None:
        self.task, self._b, self._write = a, b, write
        self._same = self._total = 0.0
        self._count = 0
        self._first: list[tuple[str, str, str, str]] = []

    def add(self, a: Inference, b: Inference) -> None:
        ours, theirs = self.task.predict(a.outputs, a.frame), self._b.predict(b.outputs, b.frame)
        found = self.task.compare(ours, theirs)
        self._same, self._total = self._same + found.same, self._total + found.total
        for each in found.disagreements:
            self._count += 1
            self._write(row := (a.case.name, *each))
            self._first += [row][: 2 * _WORST - len(self._first)]

    def result(self, limits: Limits) -> tuple[TaskAgreement, str | None, bool]:
        """Return the agreement, any failure, and whether there was nothing to hold to its limit."""
        share = self._same / self._total if self._total else 1.0
        least = MIN_AGREEMENT if limits == Limits() else limits.min_agreement
        found = TaskAgreement(
            self.task.head.task, share, self.task.measure, self._count, self._first
        )
        limit = "--min-agreement" if limits.min_agreement else "the default --min-agreement"
        failure = f"{_percent(share)} {found.measure}, and {limit} is {_percent(least)}."
        return (
            found,
            failure if _below(share, least) else None,
            least is not None and not self._total,
        )
