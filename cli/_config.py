"""`packcall config`."""

from __future__ import annotations

import shlex

import click

from packcall.ffi import _paths


@click.command()
@click.option("--cflags", is_flag=True, help="Print the compiler flags that find the headers.")
@click.option(
    "--ldflags", is_flag=True, help="Print the linker flags, which include the library's rpath."
)
@click.option("--cmakedir", is_flag=True, help="Print the folder to give CMake as packcall_DIR.")
def config(cflags: bool, ldflags: bool, cmakedir: bool) -> None:
    """Print what a compiler or CMake needs to build against packcall.

    \b
    Examples:
      c++ -std=c++17 -shared -fPIC -fvisibility=hidden lib.cpp -o lib.so \\
          $(packcall config --cflags --ldflags)
      cmake -B build -Dpackcall_DIR="$(packcall config --cmakedir)"
    """
    if cmakedir == (cflags or ldflags):
        raise click.UsageError("give --cflags, --ldflags or both, or else --cmakedir alone")
    if cmakedir:
        click.echo(_paths.CMAKE_DIR)
    else:
        compiling = _paths.cflags() if cflags else []
        click.echo(shlex.join([*compiling, *(_paths.ldflags() if ldflags else [])]))
