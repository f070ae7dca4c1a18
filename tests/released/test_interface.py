"""The names, flags and JSON keys that the last release's manual shows are all still there."""

import json
from pathlib import Path

import pytest

import packcall
from modelgen import tiny

pytestmark = [pytest.mark.slow, pytest.mark.one_binding]

POSITIONAL = "POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD"
VARIADIC = "VAR_POSITIONAL", "VAR_KEYWORD"


@pytest.fixture(scope="module")
def interfaces(old, new):
    program = Path(__file__).with_name("print_interface.py")
    return [json.loads(version.run(program).stdout) for version in (old, new)]


def broken_parameters(before, after):
    """Each parameter is a name, a kind, and the repr of its default or None.

    `**options` may be spelt out. A default of None may become the value that it stood for, and the
    other way round.
    """
    kept = set()
    for position, (name, kind, default) in enumerate(before):
        if kind == "VAR_KEYWORD":
            continue
        if kind == "VAR_POSITIONAL":
            matches = [each for each in after if each[1] == kind]
        elif kind in POSITIONAL:
            kinds = kind, "POSITIONAL_OR_KEYWORD"
            matches = [each for each in after[position : position + 1] if each[1] in kinds]
            matches = [each for each in matches if kind == "POSITIONAL_ONLY" or each[0] == name]
        else:
            kinds = kind, "POSITIONAL_OR_KEYWORD"
            matches = [each for each in after if each[0] == name and each[1] in kinds]
        kept.update(each[0] for each in matches)
        if not matches:
            yield f"{name} is gone or has moved"
        elif default not in (None, now := matches[0][2]) and not (now and "None" in (default, now)):
            yield f"the default of {name} was {default}, and is {now}"
    for name, kind, default in after:
        if name not in kept and kind not in VARIADIC and default is None:
            yield f"{name} is new and has no default"


@pytest.mark.parametrize(
    ("after", "fault"),
    [
        ([], "a is gone"),
        ([["b", "POSITIONAL_OR_KEYWORD", "1"]], "a is gone"),
        ([["a", "KEYWORD_ONLY", "1"]], "a is gone or has moved"),
        ([["a", "POSITIONAL_OR_KEYWORD", "2"]], "the default of a"),
        ([["a", "POSITIONAL_OR_KEYWORD", "1"], ["b", "KEYWORD_ONLY", None]], "b is new"),
    ],
)
def test_a_broken_signature_is_noticed(after, fault):
    assert fault in next(broken_parameters([["a", "POSITIONAL_OR_KEYWORD", "1"]], after))


def test_python_names_and_signatures(interfaces, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before, after = (each["names"] for each in interfaces)
    assert before["packcall.rpc.Session.upload"]["parameters"]
    # The changelog has these two.
    del before["packcall.rpc.ModelJob.evaluate"]
    job = before["packcall.rpc.ModelJob"]["parameters"]
    job[2:] = [[name, "KEYWORD_ONLY", x] for name, _, x in job[2:] if name != "evaluate"]

    Path("m.tflite").write_bytes(tiny.affine())
    instances = {
        "packcall.Board": packcall.Board(),
        "packcall.rpc.ModelJob": packcall.rpc.ModelJob("m.tflite"),
        "packcall.results.Sweep": packcall.sweep("m.tflite", runs=1),
    }
    for owner, _, attribute in (each.rpartition(".") for each in before.keys() - after.keys()):
        assert hasattr(instances.get(owner), attribute), f"{owner}.{attribute} is gone"
    faults = []
    for name in before.keys() & after.keys():
        was, now = before[name], after[name]
        faults += [f"{name} is no {base}" for base in was["bases"] if base not in now["bases"]]
        if was["parameters"] is not None:
            found = broken_parameters(was["parameters"], now["parameters"] or [])
            faults += [f"{name}: {fault}" for fault in found]
    assert faults == []


def test_commands_and_flags(interfaces):
    before, after = (each["commands"] for each in interfaces)
    assert "--threads" in before["bench"]
    assert sorted(before.keys() - after.keys()) == []
    faults = []
    for command, flags in before.items():
        faults += [f"{command} {flag} is gone" for flag in flags.keys() - after[command].keys()]
        for flag, now in after[command].items():
            was = flags.get(flag, {**now, "required": False})
            changes = {
                "has become required": now["required"] > was["required"],
                "no longer repeats": now["repeats"] < was["repeats"],
                "has gained or lost its value": now["takes_a_value"] != was["takes_a_value"],
                "has lost a choice": now["choices"] and set(was["choices"]) - set(now["choices"]),
            }
            faults += [f"{command} {flag} {what}" for what, is_so in changes.items() if is_so]
    assert faults == []


def keys(document, path=""):
    """Return each key in a JSON document, such as `.outputs[].name`."""
    if isinstance(document, dict):
        inner = [{f"{path}.{key}", *keys(each, f"{path}.{key}")} for key, each in document.items()]
    else:
        inner = [keys(each, f"{path}[]") for each in document] if isinstance(document, list) else []
    return set().union(*inner)


@pytest.mark.parametrize(
    "line",
    [
        "inspect colour.tflite",
        "run colour.tflite val/green/0.png --labels labels.txt",
        "eval colour.tflite val --labels labels.txt",
        "compare affine.tflite affine.tflite --random 3",
        "bench affine.tflite --profile",
        "sweep affine.tflite",
        "doctor",
    ],
)
def test_a_command_prints_every_json_key(old, new, line):
    released, today = old.json(*line.split()), new.json(*line.split())
    assert sorted(keys(released) - keys(today)) == []
    assert today["schema_version"] == released["schema_version"]
