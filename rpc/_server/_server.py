"""A supervisor on a thread of this process: listening on a port, or private to one session."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterable

from packcall.rpc._adapters import tvm
from packcall.rpc._arguments import StrPath, check_seconds, check_size
from packcall.rpc._client._adb import Phone
from packcall.rpc._client._dialer import Dialer
from packcall.rpc._client._session import PrivateServer, Session
from packcall.rpc._log import log
from packcall.rpc._server._occupancy import Limits
from packcall.rpc._server._registration import registration_config
from packcall.rpc._server._relay import Relay
from packcall.rpc._server._supervisor import (
    CACHE_SIZE,
    CLIENT_TIMEOUT,
    Supervisor,
    default_cache_dir,
)
from packcall.rpc._server._turns import ServerTurn, Turn
from packcall.rpc._service import Admission, Listening, LoopThread, find_credentials, listen
from packcall.rpc._text import encodable
from packcall.rpc._wire._lab_messages import MAX_NAME, NATIVE
from packcall.rpc._worker._worker import Setup
from packcall.runtime._machine import find_tpu
from packcall.runtime._system import machine_name

THIS_MACHINE = "this machine"

_RISK = "run code on this machine as you"


class Server(Listening):
    """Serve this machine to one client at a time, until `close()`.

    Args:
        host: A server runs whatever it is sent, so any address but loopback needs `credentials`,
            or else `insecure=True`.
        port: 0 takes any free port. Read it from the attribute `port`.
        port_end: If given, take the first free port from `port` up to, but not including, this.
        tracker_addr, key: A tracker's (host, port), and the key by which its clients ask for this
            board. The server registers when it can, and again after any outage.
        custom_addr: The HOST or HOST:PORT that the tracker gives out, if clients reach this server
            at another address than the tracker sees.
        credentials: A file from `packcall keygen`; by default, $PACKCALL_CREDENTIALS if set.
        insecure: Without credentials, admit anyone, and not only this user and root.
        name: What clients call the board; by default, its host name.
        tpu: The one Edge TPU that this board has, such as "usb:1", which also goes into the default
            name. With a server for each, the TPUs of one host are several boards.
        client_timeout: A client that is silent for this many seconds loses the board. 0 is never.
        session_limit: The most seconds that any session may last. 0 is no limit.
        load_library, imports: Shared libraries and Python modules that each worker loads first,
            for the global functions that they register.
        cache_dir, cache_size: Where models and uploads are kept between sessions, and how many
            bytes of them. By default, packcall/uploads in the user's cache. 0 keeps nothing.
            Only this user can read them.
        tvm_compat: Also serve `tvm.rpc.connect`, on the same port. TVM's protocol has no
            authentication, so this cannot go with `credentials`.
        on: "adb://[SERIAL]" serves that phone, on this machine's port, in place of this machine.
            Libraries, modules and the cache are then the phone's.
    """

    __module__ = "packcall.rpc"

    def __init__(
        self,
        host: str = "127.0.0.1",
        port: int = 9090,
        *,
        port_end: int | None = None,
        tracker_addr: tuple[str, int] | str | None = None,
        key: str = "",
        custom_addr: str | None = None,
        credentials: StrPath | None = None,
        insecure: bool = False,
        name: str | None = None,
        tpu: str | None = None,
        client_timeout: float = CLIENT_TIMEOUT,
        session_limit: float = 0,
        load_library: StrPath | Iterable[StrPath] = (),
        imports: str | Iterable[str] = (),
        cache_dir: StrPath | None = None,
        cache_size: int = CACHE_SIZE,
        tvm_compat: bool = False,
        on: str | None = None,
    ) -> None:
        if on is not None and tpu is not None:
            raise ValueError("tpu (--tpu) cannot go with on (--on), as a phone has no Edge TPU")
        phone = None if on is None else Phone.parse(on).find()
        served = None if tpu is None else find_tpu(tpu)
        suffix = f"-{served.name.replace(':', '')}" if served else ""
        name = name or (phone and phone.model()) or machine_name() + suffix
        self.name = encodable(name)[:MAX_NAME]
        limits = Limits(
            check_seconds("session_limit", session_limit),
            check_seconds("client_timeout", client_timeout),
        )
        libraries = [load_library] if isinstance(load_library, (str, os.PathLike)) else load_library
        modules = [imports] if isinstance(imports, str) else list(imports)
        if cache_dir is not None or not phone:  # A phone's own default is known only there.
            cache_dir = os.path.abspath(default_cache_dir() if cache_dir is None else cache_dir)
        setup = Setup(
            [os.path.abspath(library) for library in libraries],
            [*modules, tvm().worker_module] if tvm_compat else modules,
            find_credentials(credentials, tvm_compat),
            cache_dir or "",
            check_size("cache_size", cache_size),
            lists_engines=tracker_addr is not None,
            tpu_path=served.path if served else None,
        )
        admission = Admission.of(setup.credentials, insecure)
        with contextlib.ExitStack() as cleanup:
            listener = cleanup.enter_context(listen(host, port, port_end, admission, _RISK))
            config = None
            if tracker_addr is not None:
                config = registration_config(listener, tracker_addr, key, custom_addr)
                if tvm_compat:
                    config = config._replace(protocols=(NATIVE, tvm().protocol))
            service: Relay | Supervisor = (
                Relay(phone, self.name, setup, limits, admission, config)
                if phone
                else Supervisor(self.name, setup, limits, ServerTurn(), admission, config)
            )
            self._gateway = None
            if tvm_compat:
                self._gateway = tvm().gateway(service.acceptor, key, limits.silence)
            cleanup.pop_all()
        super().__init__(self.name, service, listener, admission)
        if tracker_addr is None and (custom_addr or (key and not tvm_compat)):
            log.warning("no tracker was given (--tracker), so none will send clients here")

    def close(self) -> None:
        """End the current session, if there is one, and stop listening."""
        super().close()
        if self._gateway:
            self._gateway.close()


def local_session(session_timeout: float = 0) -> Session:
    """Open a session with a private worker on this machine. It has no port, and no cache."""
    session_timeout = check_seconds("session_timeout", session_timeout)
    supervisor = Supervisor(THIS_MACHINE, Setup([], [], None, "", 0), Limits(), Turn())
    thread = LoopThread(supervisor, None)
    dial = functools.partial(supervisor.acceptor.dial, thread.loop, "this process")
    return PrivateServer(Dialer(THIS_MACHINE, dial), 0, thread.close).open(session_timeout)
