"""`Function.map` over a session: many calls in each round trip.

A batch is one ordinary call, of the service `map`. So callbacks, writes to arrays, failures and
Ctrl-C are as in any call, and nothing is in flight while the consumer or the source runs.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from time import monotonic
from typing import Any

import numpy as np

from packcall.ffi._errors import raise_as_it_is
from packcall.ffi._function import as_arguments
from packcall.rpc._calls._handles import Endpoint, RemoteFunction
from packcall.rpc._calls._values import PLAIN, Packer, fingerprint
from packcall.rpc._wire._payload import PIECE

# Either end stops adding to a batch at the first of these limits.
MAX_CALLS = 1000
_MAX_TOKENS = 3000  # So many of the longest strings still fit an envelope.
_MAX_BYTES = PIECE
_MAX_SECS = 0.1

_Batch = list[tuple[Any, ...]]

_NUMPY_NUMBERS = [np.dtype(code).type for code in "?" + np.typecodes["AllInteger"] + "efd"]
_all_immutable = PLAIN.union([bytes], _NUMPY_NUMBERS).issuperset


def map_in_batches(function: RemoteFunction, calls: Iterable[Sequence[Any]]) -> Iterator[Any]:
    """Yield each call's result. An error is raised in its turn, even one from `calls` itself."""
    is_stored = isinstance(calls, (list, tuple))
    return _results(function, _batches(function._peer, iter(calls), is_stored))


def _results(function: RemoteFunction, batches: Iterable[_Batch]) -> Iterator[Any]:
    peer, most = function._peer, MAX_CALLS
    for batch in batches:
        while batch:
            sent = batch[:most]
            args = function, [*map(len, sent)], *itertools.chain.from_iterable(sent)
            results, stopped, raise_error = peer.call("map", "map", args, function._flags)
            yield from results
            if raise_error:
                raise_error.name = function.name
                raise_error()
            del batch[: len(results)]
            # The calls that the worker left are sent again, so next time it is sent fewer.
            most = len(results) if stopped else min(2 * most, MAX_CALLS)


def _batches(peer: Endpoint, source: Iterator[Sequence[Any]], is_stored: bool) -> Iterator[_Batch]:
    """Split calls into batches. One that cannot be taken or sent raises in its turn."""
    while True:
        batch: _Batch = []
        # A list may yet grow by its own results, unless its iterator is asked past the end.
        most = min(operator.length_hint(source), MAX_CALLS) if is_stored else MAX_CALLS
        try:
            with Packer(peer).trial() as trial:
                deadline = monotonic() + _MAX_SECS
                for args in map(as_arguments, itertools.islice(source, most)):
                    trial.add(args)
                    batch.append(args)
                    # A lazy source may change what it has given, as when it reuses a buffer.
                    may_change = not (is_stored or _all_immutable(map(type, args)))
                    if may_change or _is_full(trial, deadline):
                        break
        except Exception:
            yield batch
            raise
        if not batch:
            return
        yield batch


def run_batch(
    peer: Endpoint, function: Callable[..., Any], counts: list[int], *values: Any
) -> tuple[list[Any], bool, Callable[[], Any] | None]:
    """Call `function` on each count of `values`, until a call fails or a limit is reached.

    Return the results, whether it stopped so, and for a failure a function that raises its error.
    """
    results: list[Any] = []
    start, deadline = 0, monotonic() + _MAX_SECS
    are_immutable = _all_immutable(map(type, values))
    with Packer(peer).trial() as trial:
        for count in counts:
            args = values[start : start + count]
            start += count
            before = None if are_immutable else _fingerprints(args)
            try:
                result = function(*args)
                trial.add((result,))
            except Exception as error:
                return results, True, functools.partial(raise_as_it_is, error)
            results.append(result)
            # A later call may have a copy of the array that this one wrote to, which is now stale.
            if _is_full(trial, deadline) or (before and before != _fingerprints(args)):
                return results, True, None
    return results, False, None


def _is_full(trial: Packer, deadline: float) -> bool:
    size = trial.size + trial.size_of_handles
    return size >= _MAX_BYTES or len(trial.tokens) >= _MAX_TOKENS or monotonic() >= deadline


def _fingerprints(values: Iterable[Any]) -> list[bytes]:
    """Return a fingerprint of each writable array in `values`, at any depth."""
    found = []
    for value in values:
        if isinstance(value, (list, tuple, dict)):
            found += _fingerprints(value.values() if isinstance(value, dict) else value)
        elif isinstance(value, np.ndarray) and value.flags.writeable:
            found.append(fingerprint(value))
    return found
