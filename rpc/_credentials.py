"""Mutual TLS from one file: a private key and its self-signed certificate.

Each end presents that certificate and trusts no other, so holding the file is the whole of being
let in. Dates and host names are not checked: a board without a clock battery starts in the past,
and its address changes.
"""

from __future__ import annotations

import os
import secrets
import ssl
import subprocess
import sys

from packcall.rpc._arguments import StrPath
from packcall.rpc._errors import AuthenticationError, RPCError

_NO_CHECK_TIME = 0x200000  # `ssl` has no name for OpenSSL's X509_V_FLAG_NO_CHECK_TIME.
_CONFIG = b"[req]\ndistinguished_name = name\n[name]\n"  # This replaces the system's.
_MAKE = (
    "openssl req -x509 -config /dev/stdin -nodes -days 36500 -keyout /dev/stdout "
    "-newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -pkeyopt ec_param_enc:named_curve"
)


def keygen(path: StrPath) -> None:
    """Write new credentials to `path`, readable by its owner alone. It must not exist yet."""
    command = [*_MAKE.split(), "-subj", f"/CN=packcall-{secrets.token_hex(8)}"]
    try:
        made = subprocess.run(command, input=_CONFIG, capture_output=True, check=True)
    except FileNotFoundError:
        raise RPCError("making credentials needs the `openssl` command; install OpenSSL") from None
    except subprocess.CalledProcessError as error:
        reason = error.stderr.decode(errors="replace").strip()
        raise RPCError(f"openssl could not make credentials: {reason}") from None
    with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(made.stdout)


def find(credentials: StrPath | None) -> str | None:
    """The absolute path of the given file, or else of $PACKCALL_CREDENTIALS, or else None."""
    if credentials is None:
        credentials = os.environ.get("PACKCALL_CREDENTIALS") or None
    return None if credentials is None else os.path.abspath(credentials)


def tls_context(path: str, *, server: bool) -> ssl.SSLContext:
    if not ssl.HAS_TLSv1_3:
        raise AuthenticationError(
            f"credentials need TLS 1.3, which this Python ({sys.executable}) lacks, as it was "
            f"built with {ssl.OPENSSL_VERSION}. Use one with OpenSSL 1.1.1 or later, such as "
            "python.org's, or reach the board with --on ssh://USER@HOST"
        )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server else ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname = False
    context.verify_mode = ssl.CERT_REQUIRED
    context.verify_flags |= _NO_CHECK_TIME
    if server:
        context.num_tickets = 0
    try:
        context.load_cert_chain(path, password="")  # With none, OpenSSL would prompt for one.
        context.load_verify_locations(path)
        mode = os.stat(path).st_mode
    except OSError as error:
        reason = "it has no key and certificate" if isinstance(error, ssl.SSLError) else None
        raise AuthenticationError(
            f"cannot use {path} as credentials: {reason or error.strerror}. "
            "`packcall keygen` writes such a file"
        ) from None
    if mode & 0o007:
        raise AuthenticationError(
            f"{path} is a secret, but every user of this machine has access to it. "
            f"Run `chmod 600 {path}`"
        )
    return context
