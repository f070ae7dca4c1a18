"""`packcall completion`, and what each parameter offers to the shell."""

from __future__ import annotations

import re
from typing import Any

import click
from click.shell_completion import CompletionItem, get_completion_class

_PATHS = re.compile(r"FILE|MODEL|INPUT|DATA|DIR|FOLDER|LIB|PATH|\b[AB]\b")


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
def completion(shell: str) -> None:
    """Print the script with which a shell completes commands, options and files.

    Add the script to your shell's start-up file, which is ~/.bashrc, ~/.zshrc or config.fish.

    \b
    Example:
      packcall completion bash >> ~/.bashrc
    """
    script = get_completion_class(shell)
    assert script
    root = click.get_current_context().find_root().command
    click.echo(script(root, {}, "packcall", "_PACKCALL_COMPLETE").source())


def offer_files(command: click.Command) -> None:
    """The verbs check their own paths, so no parameter has the `click.Path` that would do this."""
    for each in command.params:
        if _PATHS.search(each.metavar or each.human_readable_name):
            each.shell_complete = _files  # type: ignore[method-assign]


def _files(ctx: Any, incomplete: str) -> list[CompletionItem]:
    return [CompletionItem(incomplete, type="file")]
