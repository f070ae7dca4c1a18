"""The `packcall` command: options and presentation over the layers below."""

from packcall.cli._main import main

__all__ = ["main"]
