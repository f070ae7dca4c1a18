"""The checks, on made-up machines. tests/cli/test_doctor.py has the whole command."""

import grp
import os
import re
import shlex
import shutil
import subprocess
import types

import psutil
import pytest

from packcall.runtime._doctor import _coral, _edgetpu, _software
from packcall.runtime._doctor._examination import Check, run
from packcall.runtime._doctor._finding import Case
from packcall.runtime._targets import _devices
from support.machine import PI_4_FIRMWARE
from support.machine import machine as machine

pytestmark = pytest.mark.one_binding

ANY_TPU = Case("")
BOOT_RULE = 'SUBSYSTEM=="usb",ATTRS{idVendor}=="1a6e",ATTRS{idProduct}=="089a",GROUP="plugdev"'
USED_RULE = 'SUBSYSTEM=="usb",ATTRS{idVendor}=="18d1",ATTRS{idProduct}=="9302",GROUP="plugdev"'


def found(check, case=Case()):  # noqa: B008
    (finding,) = check(case)
    assert bool(finding.remedy) == (finding.status in ("fault", "warning"))
    return f"{finding.status}: {finding.summary} {finding.remedy}"


@pytest.mark.slow
def test_a_check_that_is_lost_is_a_finding_and_the_rest_go_on(tmp_path, monkeypatch):
    (tmp_path / "unruly.py").write_text("""
import ctypes, os, signal
from packcall.runtime._doctor._finding import ok
def chatters(case): os.write(1, b"noise\\n"); yield ok("caf\\udce9")
def raises(case): raise KeyError("gone")
def crashes(case): os.write(2, b"last words"); ctypes.string_at(0)
def exits(case): os._exit(3)
def hangs(case): signal.pause()
""")
    monkeypatch.syspath_prepend(tmp_path)
    import unruly

    before = psutil.Process().children()
    checks = [
        Check("raises", unruly.raises, "Mend it."),
        Check("crashes", unruly.crashes, "Mend it."),
        Check("exits", unruly.exits, "Mend it."),
        Check("chatters", unruly.chatters, "Mend it."),
        Check("hangs", unruly.hangs, "Mend it.", seconds=0.1),
        Check("depends", unruly.chatters, "", ["chatters", "hangs"]),
    ]
    assert [(each.status, each.summary, each.remedy) for each in run(checks, Case())] == [
        ("fault", "The check raised KeyError: 'gone'.", "Mend it."),
        ("fault", "The check died of SIGSEGV. Last output: last words", "Mend it."),
        ("fault", "The check exited with status 3.", "Mend it."),
        ("ok", "caf\\udce9", ""),
        ("fault", "The check did not finish in 0.1 s.", "Mend it."),
        ("skipped", "Fix first: hangs.", ""),
    ]
    assert psutil.Process().children() == before


@pytest.mark.parametrize(
    ("version", "status"), [("2.36", "ok"), ("2.28", "ok"), ("2.9", "fault"), ("", "warning")]
)
def test_glibc(monkeypatch, version, status):
    monkeypatch.setattr(_software, "glibc_version", lambda: version)
    assert found(_software.glibc).startswith(status)


def test_pypis_pycoral_is_told_from_googles(machine, monkeypatch):
    machine.write("site/pycoral", **{"__init__.py": "raise SystemExit"})
    monkeypatch.syspath_prepend(machine.root / "site")
    assert found(_software.pycoral).startswith("warning")
    assert found(_software.pycoral, ANY_TPU).startswith("fault")
    assert "pip uninstall pycoral" in found(_software.pycoral)
    machine.write("site/pycoral/utils", **{"edgetpu.py": ""})
    assert found(_software.pycoral, ANY_TPU).startswith("ok: Google's")


def test_a_pis_power_is_reported_even_if_it_has_recovered(machine):
    machine.pi()
    assert found(_software.conditions).startswith("ok: Raspberry Pi 4 Model B Rev 1.4, Cortex-A72")
    for word in "50005", "50000":
        machine.write(PI_4_FIRMWARE, get_throttled=word)
        assert "stronger power supply" in found(_software.conditions)


def test_a_pcie_card_without_its_driver(machine):
    machine.pci_tpu(driver=False)
    assert "0000:01:00.0 has no driver. Install gasket-dkms" in found(_edgetpu.devices)
    assert list(_edgetpu.permissions(Case())) == []


def test_a_container_that_lacks_the_node(machine):
    machine.pci_tpu().unlink()
    assert "--device /dev/apex_0" in found(_edgetpu.devices)


def test_only_the_tpus_that_are_wanted_and_served_are_checked(machine, monkeypatch):
    machine.pci_tpu()
    machine.usb_tpu()
    assert [each.node for each in _devices.attached()] == ["/dev/apex_0", "/dev/bus/usb/002/004"]
    assert [each.kind for each in _devices.attached("pci")] == ["pci"]
    monkeypatch.setenv(_devices._SERVED, "/sys/bus/usb/devices/2-1")
    assert [each.kind for each in _devices.attached()] == ["usb"]


@pytest.mark.parametrize("usb_id", _devices.USB_IDS)
@pytest.mark.parametrize(
    ("speed", "status"), [(10000, "ok"), (5000, "ok"), (480, "warning"), (1.5, "warning")]
)
def test_usb_speed(machine, usb_id, speed, status):
    machine.usb_tpu(usb_id, speed)
    assert found(_edgetpu.usb_speed).startswith(status)


def test_an_unknown_usb_speed_is_no_finding(machine):
    machine.usb_tpu(speed="unknown")
    assert list(_edgetpu.usb_speed(Case())) == []


def test_a_holder_that_is_not_packcall_is_named(machine):
    machine.write("proc/4242", comm="frigate")
    machine.write("proc/4242/fd")
    (machine.root / "proc/4242/fd/9").symlink_to("/dev/bus/usb/002/004")
    assert _edgetpu.opener("/dev/bus/usb/002/004") == "process 4242 (frigate)"
    assert _edgetpu.opener("/dev/bus/usb/002/005") is None


@pytest.fixture
def user(monkeypatch):
    """An ordinary user, even if the tests run as root, and a node that is closed to them."""
    user = types.SimpleNamespace(may_open=False, groups=[], members=[], mode=0o664, gid=0)
    node = lambda path: os.stat_result((user.mode, 0, 0, 1, 0, user.gid, 0, 0, 0, 0))  # noqa: E731
    remedy = _edgetpu._remedy
    monkeypatch.setattr(_edgetpu, "_remedy", lambda tpu, path: remedy(tpu, node(path)))
    monkeypatch.setattr(_edgetpu, "may_open", lambda node: user.may_open)
    monkeypatch.setattr(_edgetpu, "_user", lambda: "pi")
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    monkeypatch.setattr(os, "getegid", lambda: 1000)
    monkeypatch.setattr(os, "getgroups", lambda: user.groups)
    monkeypatch.setattr(grp, "getgrgid", lambda gid: ("coral", "x", gid, user.members))
    return user


def test_the_remedys_command_writes_rules_that_cover_both_ids(machine, user):
    machine.usb_tpu()
    said = found(_edgetpu.permissions)
    assert said.startswith("fault: pi may not open /dev/bus/usb/002/004")
    command = next(line for line in said.splitlines() if line.startswith("printf"))
    machine.rules(subprocess.check_output(shlex.split(command.partition(" | ")[0]), text=True))
    assert "have not taken effect" in found(_edgetpu.permissions)
    user.may_open = True
    assert found(_edgetpu.permissions).startswith("ok")


def test_a_pcie_card_needs_its_own_rule(machine, user):
    machine.pci_tpu()
    assert 'SUBSYSTEM=="apex", MODE="0660"' in found(_edgetpu.permissions)


def test_each_step_of_joining_the_group(machine, user):
    machine.usb_tpu()
    user.gid = 46
    assert "sudo usermod -aG coral pi" in found(_edgetpu.permissions)
    user.members = ["pi"]
    assert "after this login began" in found(_edgetpu.permissions)
    user.groups = [46]
    assert "device policy" in found(_edgetpu.permissions)


@pytest.mark.parametrize(
    ("rules", "status"),
    [
        ([BOOT_RULE, USED_RULE], "ok"),
        (['ATTR{idVendor} == "1a6e|18d1", \\', '  MODE="0666"'], "ok"),
        ([BOOT_RULE, 'ATTRS{idVendor}=="18d1", TAG+="uaccess"'], "ok"),
        ([BOOT_RULE], "fault"),
        ([BOOT_RULE, f"# {USED_RULE}"], "fault"),
        ([BOOT_RULE, USED_RULE.replace("9302", "4ee7")], "fault"),  # A phone's.
        ([BOOT_RULE, 'ATTRS{idVendor}=="18d1", ENV{ID_AUTOSUSPEND}="1"'], "fault"),
        ([USED_RULE], "warning"),
        ([], "warning"),
    ],
)
def test_access_must_outlast_the_change_of_id(machine, user, rules, status):
    user.may_open = True
    machine.usb_tpu()
    machine.rules(*rules, folder="lib")
    assert found(_edgetpu.permissions).startswith(status)


def test_a_rules_file_in_etc_hides_the_packages(machine, user):
    user.may_open = True
    machine.usb_tpu()
    machine.rules(BOOT_RULE, USED_RULE, folder="usr/lib")
    machine.rules(BOOT_RULE)
    assert "no udev rule covers 18d1:9302" in found(_edgetpu.permissions)


def install_libedgetpu(machine, version):
    status = f"Package: libedgetpu1-std\nStatus: install ok installed\nVersion: {version}\n"
    machine.write(
        "var/lib/dpkg", status=f"{status}Architecture: all\nMaintainer: x\nDescription: x"
    )


@pytest.mark.parametrize(
    ("system", "library", "steps"),
    [
        ("ID=mendel", "16.0", ["tflite-runtime==2.9.1"]),
        ("VERSION_CODENAME=bookworm", None, ["ai-edge-litert==2.0.2", "ai-edge-litert==2.1.6"]),
    ],
)
def test_the_remedies_for_a_coral_lead_through_the_table_and_end(
    machine, monkeypatch, system, library, steps
):
    if not shutil.which("dpkg-query"):
        pytest.skip("needs dpkg")
    monkeypatch.setattr(_coral, "glibc_version", lambda: "2.36")
    machine.write("etc", **{"os-release": system})
    remedy = found(_edgetpu.library, ANY_TPU)
    assert "packcall deploy" in remedy
    install_libedgetpu(machine, library or re.search(r"install \./\S+_(\S+)\.bookworm", remedy)[1])
    advised, runtime = [], ("ai-edge-litert", "2.4.1")
    while step := re.match(r"Run .*--with (\S+)==(\S+)`", _coral.next_pairing(*runtime)):
        runtime = step.groups()
        advised.append("==".join(runtime))
        assert advised == steps[: len(advised)]
    assert advised == steps
    # On Debian 13, deploy starts at the last of these.
    last = _coral.next_pairing(*runtime)
    assert (steps[0] in last, "--self-test" in last) == (len(steps) > 1, True)


def test_the_steps_for_a_pcie_coral_on_a_pi_5(machine, monkeypatch):
    machine.write("sys/firmware/devicetree/base", model="Raspberry Pi 5 Model B Rev 1.0")
    assert "dtparam=pciex1" in found(_edgetpu.devices, ANY_TPU)
    machine.pci_tpu(driver=False)
    assert "feranick/gasket-driver" in found(_edgetpu.devices)
    machine.write("sys/module/apex")
    assert re.search("refused the card.*kernel=kernel8.img", found(_edgetpu.devices))
    monkeypatch.setattr(os, "sysconf", lambda _: 16384)
    assert "kernel=kernel8.img" in found(_edgetpu.page_size)


@pytest.mark.parametrize(
    ("model", "remedy"), [("Raspberry Pi 5 Model B", "pineboards-hat-ai"), ("Other", "MSI-X")]
)
def test_a_driver_that_got_no_interrupts_still_makes_its_node(machine, model, remedy):
    machine.write("sys/firmware/devicetree/base", model=model)
    machine.pci_tpu()
    tpu = _devices.Tpu("pci:0", "pci", "/dev/apex_0")
    machine.write("sys/class/apex/apex_0", status="ALIVE")
    assert found(_edgetpu.devices).startswith("ok")
    machine.write("sys/class/apex/apex_0", status="LAMED")
    assert re.match(f"fault: .* got no interrupts.*{remedy}", found(_edgetpu.devices))
    assert "no interrupts" in _devices.obstacle(tpu)
