"""Print the Python names and the commands' options that the manual's reference shows, as JSON."""

import dataclasses
import functools
import importlib
import inspect
import json

import click

import packcall
from packcall.cli import main
from packcall.runtime import tflite

MODULES = "packcall", "packcall.ffi", "packcall.results", "packcall.rpc", "packcall.runtime"
PROTOCOLS = "call", "enter", "exit", "getitem", "contains", "iter", "len", "array", "dlpack"


def parameters(function):
    try:
        found = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):  # Some that are written in C have no signature.
        return None
    return [
        [each.name, each.kind.name, None if each.default is each.empty else repr(each.default)]
        for each in found
        if not each.name.startswith("_") or each.kind is each.VAR_POSITIONAL
    ]


def describe(name, thing):
    is_result = name.startswith("packcall.results.") and inspect.isclass(thing)  # Users make none.
    is_called = callable(thing) and not is_result
    entry = {"parameters": parameters(thing) if is_called else None, "bases": []}
    yield name, entry
    if not inspect.isclass(thing):
        return
    entry["bases"] = [base.__name__ for base in thing.__mro__ if issubclass(base, BaseException)]
    entry["bases"] += [base.__name__ for base in (tuple, str) if issubclass(thing, base)]
    fields = dataclasses.fields(thing) if dataclasses.is_dataclass(thing) else ()
    for member in {*dir(thing), *(field.name for field in fields)}:
        if not member.startswith("_") or member.strip("_") in PROTOCOLS:
            found = getattr(thing, member, None)
            yield from describe(f"{name}.{member}", found if inspect.isroutine(found) else None)


def names():
    yield from describe("packcall.inspect", packcall.inspect)
    yield from describe("packcall.runtime.tflite.create", tflite.create)
    yield from describe("packcall.runtime.tflite.Model", tflite.Model)
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            yield from describe(f"{module.__name__}.{name}", getattr(module, name))


def options(command):
    position = 0
    for each in command.params:
        is_option = isinstance(each, click.Option)
        position += not is_option
        for flag in [*each.opts, *each.secondary_opts] if is_option else [f"argument {position}"]:
            yield (
                flag,
                {
                    "takes_a_value": not (is_option and each.is_flag),
                    "repeats": each.multiple or each.nargs == -1,
                    "required": each.required,
                    "choices": list(map(str, getattr(each.type, "choices", ()))),
                },
            )


command_named = functools.partial(main.get_command, click.Context(main))
commands = {name: command_named(name) for name in main.list_commands(None)}
flags = {name: dict(options(command)) for name, command in {"": main, **commands}.items()}
print(json.dumps({"names": dict(names()), "commands": flags}))
