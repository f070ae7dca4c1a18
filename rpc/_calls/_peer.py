"""The other end of a session. A client and a worker each have one, and call and answer alike."""

from __future__ import annotations

import abc
import contextlib
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

from packcall.rpc._calls._batches import map_in_batches
from packcall.rpc._calls._channel import Channel
from packcall.rpc._calls._handles import Endpoint, RemoteFunction


class ThreadState(threading.local):
    channel: Channel | None = None


class Peer(Endpoint):
    """Gives each thread a channel for its calls."""

    def __init__(self, name: str, released: deque[int]) -> None:
        super().__init__(name, released)
        self.thread = ThreadState()

    @abc.abstractmethod
    def channel(self) -> AbstractContextManager[Channel]:
        """Give this thread a channel that is not busy, at least for the length of a block."""

    def call(self, target: int | str, name: str, args: Sequence[Any], flags: int = 0) -> Any:
        channel = self.thread.channel
        if channel is None or channel.busy or channel.refusal:
            with self.channel():
                return self.call(target, name, args, flags)
        if channel.pipelined:
            with self.exchange(channel):
                while channel.pipelined:
                    channel.collect(self)
            return self.call(target, name, args, flags)
        return channel.call(self, target, name, args, flags)

    def call_each(self, function: RemoteFunction, calls: Iterable[Sequence[Any]]) -> Iterator[Any]:
        return map_in_batches(function, calls)

    @contextlib.contextmanager
    def exchange(self, channel: Channel) -> Iterator[None]:
        """Hold `channel` while pipelined calls are sent or collected."""
        with channel.lock:
            try:
                channel.busy = True
                yield
                channel.busy = False
            except BaseException as error:
                self.fail(channel, error)
