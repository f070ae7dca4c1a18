"""A supervisor's event loop, on a daemon thread. If the program dies, the nursery cleans up."""

from __future__ import annotations

import asyncio
import contextlib
import os
import socket
import threading
from concurrent.futures import Future

from packcall.rpc._board._supervisor import Supervisor
from packcall.rpc._forks import keep_from_children


class SupervisorThread:
    def __init__(self, supervisor: Supervisor, listener: socket.socket | None) -> None:
        """Return once it is ready to serve. It owns `listener`."""
        self._supervisor = supervisor
        self._listener = listener and keep_from_children(listener)
        self._pid = os.getpid()
        self._loop = asyncio.new_event_loop()
        self._ready: Future[None] = Future()
        self._finished = threading.Event()
        self._main = self._loop.create_task(self._serve())
        threading.Thread(target=self._run, name="packcall-supervisor", daemon=True).start()
        try:
            self._ready.result()
        except BaseException:
            self.close()
            raise

    def dial(self) -> socket.socket:
        """Connect without a port."""
        ours, theirs = socket.socketpair()
        try:
            self._loop.call_soon_threadsafe(self._supervisor.admit, theirs, "this process")
        except RuntimeError:  # The loop is closed, and so the caller will find the connection.
            theirs.close()
        return ours

    def wait(self) -> None:
        if os.getpid() == self._pid:  # A forked child has no thread to wait for.
            self._finished.wait()

    def close(self) -> None:
        with contextlib.suppress(RuntimeError):  # The loop is already closed.
            self._loop.call_soon_threadsafe(self._main.cancel)
        self.wait()

    async def _serve(self) -> None:
        try:
            await self._supervisor.start(self._listener)
        except Exception as error:
            self._ready.set_exception(error)
        else:
            self._ready.set_result(None)
            await self._loop.create_future()

    def _run(self) -> None:
        try:
            with contextlib.suppress(asyncio.CancelledError):
                self._loop.run_until_complete(self._main)
            self._loop.run_until_complete(self._supervisor.stop())
        finally:
            self._loop.close()
            if self._listener:
                self._listener.close()
            self._finished.set()
