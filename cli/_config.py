"""`packcall config`."""

from __future__ import annotations

import shlex

import click

from packcall.ffi import _paths


@click.command()
@click.option("--cflags", is_flag=True, help="Compiler flags: where the headers are.")
@click.option("--ldflags", is_flag=True, help="Linker flags, with the library's rpath.")
@click.option("--cmakedir", is_flag=True, help="The folder to give CMake as packcall_DIR.")
def config(cflags: bool, ldflags: bool, cmakedir: bool) -> None:
    """Print what a compiler needs to build against packcall, quoted for the shell.

    \b
    Example:
      c++ -std=c++17 -shared -fPIC lib.cpp -o lib.so $(packcall config --cflags --ldflags)
    """
    words = []
    if cflags:
        words += _paths.cflags()
    if ldflags:
        words += _paths.ldflags()
    if cmakedir:
        words.append(str(_paths.CMAKE_DIR))
    if not words:
        raise click.UsageError("give --cflags, --ldflags or --cmakedir")
    click.echo(shlex.join(words))
