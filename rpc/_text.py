"""Text that came from a peer, or names one, made fit to show."""

from __future__ import annotations

_SHOWN_LINES = 10


def printable(text: str) -> str:
    """Escape whatever a terminal would act on."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def last_lines(output: str) -> str:
    return "\n".join(map(printable, output.strip().splitlines()[-_SHOWN_LINES:]))


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def encodable(text: str) -> str:
    """Escape lone surrogates, which UTF-8 cannot carry."""
    return text.encode(errors="backslashreplace").decode()
