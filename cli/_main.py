"""The command group: it finds commands, and turns failures into a message and an exit status.

A library's warnings, such as Pillow's about a huge image, are shown like our own.
A command is the function of its name, in a module that is imported only when it is asked for.
"""

from __future__ import annotations

import difflib
import importlib
import os
import signal
import warnings
from typing import Any

import click

from packcall._arguments import UsageError
from packcall._text import printable
from packcall.cli._terminal import print_warnings
from packcall.ffi import Error

_JOBS = {
    "Start here": {"demo": "Train three small models, and choose between them."},
    "Try a model": {
        "inspect": "Show a model's inputs, outputs, operators and labels.",
        "run": "Run a model on your inputs and show what it found.",
        "bench": "Time a model, briefly or under a sustained load.",
        "eval": "Measure a model's accuracy on a labelled set.",
        "recipe": "Show or find how a model's pictures must be prepared.",
    },
    "Choose between models": {
        "sweep": "Measure many models on many boards, and name the best.",
        "compare": "Compare two models' outputs or timings.",
        "quantize": "Make the fastest 8-bit model that stays accurate on a board.",
    },
    "Set up a board": {
        "deploy": "Install packcall on a board or a phone, through ssh or adb.",
        "doctor": "Check this machine or a board, and say how to fix each fault.",
        "server": "Serve this machine to other machines.",
        "keygen": "Write the credentials that a server and its clients share.",
    },
    "Share a lab": {
        "tracker": "Share a lab of boards among those who ask for them.",
        "boards": "Show a lab's boards, who holds them, and who is waiting.",
    },
    "Set up this machine": {
        "config": "Print the flags for building C and C++ against packcall.",
        "completion": "Print a script that completes these commands in a shell.",
    },
}
_COMMANDS = [name for commands in _JOBS.values() for name in commands]
_HIDDEN = ["tunnel"]
_VERBS = *_JOBS["Try a model"], *_JOBS["Choose between models"], "doctor"


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in (*_COMMANDS, *_HIDDEN):
            return None
        module = importlib.import_module(
            f"packcall.cli._{'verbs' if cmd_name in _VERBS else cmd_name}"
        )
        command: click.Command = getattr(module, cmd_name)
        if ctx and ctx.resilient_parsing:  # A shell is asking for completions.
            importlib.import_module("packcall.cli._completion").offer_files(command)
        return command

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        close = difflib.get_close_matches(args[0], _COMMANDS, 1, cutoff=0.65)
        if close and args[0] not in _COMMANDS and not ctx.resilient_parsing:
            ctx.fail(f"No such command {args[0]!r}. Did you mean {close[0]!r}?")
        return super().resolve_command(ctx, args)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, _COMMANDS))
        for job, commands in _JOBS.items():
            with formatter.section(job):
                formatter.write_dl([(name.ljust(width), text) for name, text in commands.items()])

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with warnings.catch_warnings():
                warnings.showwarning = lambda message, *_, **__: print_warnings([str(message)])
                return super().invoke(ctx)
        except KeyboardInterrupt:
            click.echo("Interrupted.", err=True)
            ctx.exit(128 + signal.SIGINT)
        except (BrokenPipeError, click.exceptions.Exit, click.Abort):
            raise  # Click ends these quietly.
        except (Error, OSError, ValueError, TypeError, RuntimeError, MemoryError) as error:
            if os.environ.get("PACKCALL_TRACEBACK"):
                raise
            if isinstance(error, UsageError) and (name := ctx.invoked_subcommand):
                command = click.Context(self.get_command(ctx, name) or self, ctx, name)
                raise click.UsageError(_explain(error), command) from error
            raise click.ClickException(_explain(error)) from error


def _explain(error: Exception) -> str:
    message = str(error) or type(error).__name__
    if isinstance(error, MemoryError) and not str(error):
        message = "this machine, where the command runs, is out of memory"
    elif isinstance(error, OSError) and error.strerror:
        message = f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return "\n".join(map(printable, message.splitlines()))


@click.group(
    "packcall",
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"], "show_default": True},
)
@click.version_option(package_name="packcall", message="packcall %(version)s")
def main() -> None:
    """Find which of your models is fast enough and accurate enough on a board.

    \b
    Examples:
      packcall demo
      packcall bench model.tflite
      packcall eval model.tflite val/ --on ssh://pi@board
    """
