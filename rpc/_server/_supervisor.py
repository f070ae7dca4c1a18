"""The supervisor: it decides who holds the board, and says why each session ended.

It runs no user code and sees no calls. It reads a connection's preamble, then either keeps it as a
control connection or passes its descriptor to the session's worker. There is at most one session,
and one worker: the next is started when the last is gone, so it never competes with a measurement.

Everything here runs on one event loop.
"""

from __future__ import annotations

import asyncio
import contextlib
import platform
import secrets
import socket
import time

from msgspec.structs import replace

from packcall.rpc._credentials import tls_context
from packcall.rpc._errors import ProtocolError, RPCError
from packcall.rpc._log import log
from packcall.rpc._server._occupancy import Lease, Limits, Occupancy
from packcall.rpc._server._process import ForkServer, WorkerProcess
from packcall.rpc._server._registration import Registration, RegistrationConfig
from packcall.rpc._server._turns import Turn
from packcall.rpc._service import Acceptor, Admission, Tasks
from packcall.rpc._text import last_lines, printable
from packcall.rpc._wire._codec import CONTROL, Role, beat_interval
from packcall.rpc._wire._handshake import exchange_preambles, opening
from packcall.rpc._wire._lab_messages import Facts
from packcall.rpc._wire._link import ControlLink, Link
from packcall.rpc._wire._messages import Abandon, Beat, Capabilities, Ended, Hello, Welcome
from packcall.rpc._worker._worker import Setup
from packcall.runtime._system import user_cache

CACHE_SIZE = 1 << 30
CLIENT_TIMEOUT = 600

_GRACE = 0.2  # A client may hang up and call again at once, and be heard in the other order.
_CLEANUP_WAIT = 5.0  # A worker that is stuck in a driver may take any time to die.
_STOPPED = Ended("stopped", "the server was shut down")


class Supervisor:
    _capabilities: Capabilities

    def __init__(
        self,
        name: str,
        setup: Setup,
        limits: Limits,
        turn: Turn,
        admission: Admission = Admission.OWNER,
        config: RegistrationConfig | None = None,
    ) -> None:
        self._name = name
        self._limits = limits
        self._cache_size = setup.cache_size
        self._tls = tls_context(setup.credentials, server=True) if setup.credentials else None
        self._fork_server = ForkServer(setup)
        self._listening = False
        self._spare: WorkerProcess | None = None
        self._occupancy = Occupancy(turn)
        self._registration = config and Registration(
            config, name, setup.credentials, self._occupancy
        )
        self._tasks = Tasks()
        self.acceptor = Acceptor(Role.CONTROL, admission, self._route, self._tasks)

    async def start(self, listener: socket.socket | None) -> None:
        """Learn what a worker can do, from one that then exits with all that it had to load."""
        probe = self._spare = await self._fork_server.start_worker(probe=True)
        report = None
        with contextlib.suppress(EOFError, OSError):
            report = await probe.link.receive()
        await asyncio.shield(probe.gone)
        ended = probe.died.result()
        if not isinstance(report, Capabilities):
            raise RPCError(f"a worker {ended.detail} while starting:\n{last_lines(ended.output)}")
        self._capabilities = report
        if listener:
            self._listening = True
            await self._start_spare()
            self._tasks.spawn(self.acceptor.listen(listener))
        if self._registration:
            self._tasks.spawn(self._occupancy.watch_rivals())
            await self._registration.start(_facts(report))

    async def stop(self) -> None:
        self._listening = False
        if self._registration:
            await self._registration.stop()  # This is first, so the board is never shown as free.
        while lease := self._occupancy.lease:
            lease.end(_STOPPED)
            await lease.released.wait()
        await self._tasks.cancel()
        self._occupancy.close()
        if self._spare:
            await self._spare.stop()
        self._fork_server.close()

    def give_up_waiting(self) -> None:
        """Free the machine, if it was taken for a client that has not come."""
        self._occupancy.settle()

    async def _route(self, sock: socket.socket, origin: str) -> None:
        theirs = await exchange_preambles(sock, opening(Role.CONTROL, self._tls is not None))
        if theirs.role == Role.CONTROL:
            client = await Link.accept(sock.dup(), CONTROL, CONTROL, self._tls)
            await self._take_hello(client, origin)
            return
        if theirs.role not in (Role.CALL, Role.CALLBACK):
            raise ProtocolError(f"it has the unknown role {theirs.role}")
        lease = self._occupancy.lease
        if not (lease and lease.worker and secrets.compare_digest(lease.route, theirs.route)):
            raise ProtocolError("it is no part of the current session")
        await lease.worker.adopt(sock, theirs.role)

    async def _take_hello(self, client: ControlLink, origin: str) -> None:
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(client.close)
            hello = await client.receive()
            if isinstance(hello, Abandon):
                self._abandon(hello.ticket)
                await client.finish(Ended("closed"))
                return
            if not isinstance(hello, Hello):
                raise ProtocolError(f"it began with {type(hello).__name__}, not Hello")
            for ticket in hello.abandoned:
                self._abandon(ticket)
            await self._await_release(client, beat_interval(hello.heartbeat_timeout))
            holder = f"{printable(hello.holder)} from {origin}"
            lease = Lease(client, hello, holder, self._limits)
            if refusal := self._occupancy.take(lease, hello.grant):
                await client.finish(Ended("busy", refusal))
                return
            self._tasks.spawn(self._hold(lease, client))
            cleanup.pop_all()

    def _abandon(self, ticket: bytes) -> None:
        if lease := self._occupancy.lease:
            lease.abandon(ticket)

    async def _await_release(self, client: ControlLink, interval: float) -> None:
        """Wait a while for a session that is ending, without seeming silent to the next client."""
        started = time.monotonic()
        while lease := self._occupancy.lease:
            left = started + (_CLEANUP_WAIT if lease.ending.done() else _GRACE) - time.monotonic()
            if left <= 0:
                return
            try:
                await asyncio.wait_for(lease.released.wait(), min(interval, left))
            except asyncio.TimeoutError:
                if interval < left:
                    client.send(Beat())

    async def _hold(self, lease: Lease, client: ControlLink) -> None:
        """Whatever goes wrong here, the client is told, and the board is freed."""
        worker = None
        try:
            log.info("session opened by %s", lease.holder)
            worker = await self._take_worker()
            facts = self._cache_size, self._capabilities
            client.send(Welcome(self._name, lease.route, worker.ticket, *facts))
            await lease.serve(worker)
        except Exception as error:
            if worker:
                lease.end(Ended("failed", f"its server failed with {error!r}"[:1024]))
            else:
                lease.end(Ended("crashed", f"could not be started ({error})"))
        finally:
            try:
                await self._conclude(lease, client, worker)
            finally:
                self._occupancy.release(lease)

    async def _conclude(
        self, lease: Lease, client: ControlLink, worker: WorkerProcess | None
    ) -> None:
        lease.end(_STOPPED)  # It has ended already, unless the task was cancelled.
        ended = replace(lease.ending.result(), clearing=bool(worker and not worker.gone.done()))
        log.info("session of %s ended (%s): %s", lease.holder, ended.cause, ended.detail)
        self._tasks.spawn(client.finish(ended))
        if worker:
            await worker.stop()
        await self._start_spare()
        await asyncio.sleep(0)  # The last message goes out before `stop` can cancel it.

    async def _take_worker(self) -> WorkerProcess:
        spare, self._spare = self._spare, None
        if spare and not spare.died.done():
            return spare
        if spare:
            await spare.stop()
        return await self._fork_server.start_worker()

    async def _start_spare(self) -> None:
        if self._listening:
            try:
                self._spare = await self._fork_server.start_worker()
            except Exception as error:  # The next session tries again, and reports the failure.
                log.warning("cannot start a spare worker: %s", error)


def default_cache_dir() -> str:
    return user_cache("uploads")


def _facts(worker: Capabilities) -> Facts:
    tpus = [name for kind, _, name, _ in worker.devices if kind == "edge_tpu"]
    hardware = platform.machine(), worker.cores, worker.engines, tpus
    return Facts(*hardware, worker.version, versions=worker.versions)
