"""What is wrong with this machine, and what to do about it.

The checks are reached through a global function, so asking a board is the same as asking here.
"""

from __future__ import annotations

from typing import Any

from packcall.ffi import register_func

EXAMINE = "packcall.doctor"


@register_func(EXAMINE)
def _examine(target: str, model: bytes = b"") -> list[dict[str, Any]]:
    from packcall.runtime._doctor._examination import examine

    return [finding.plain() for finding in examine(target, model)]


@register_func(f"{EXAMINE}.libedgetpu")
def _libedgetpu() -> str:
    from packcall.runtime._doctor._coral import installed_version

    return installed_version()
