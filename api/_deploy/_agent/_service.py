"""Moving the service to a release, or leaving it as it was."""

from __future__ import annotations

import contextlib
import os
import shlex
import shutil
from pathlib import Path
from typing import Any

from packcall._deploy._agent._board import Failure, tell, write
from packcall._deploy._agent._systemd import (
    NAME,
    Root,
    await_port,
    await_registration,
    disable,
    is_enabled,
    is_serving,
    load,
    log,
    remove,
    render,
    server_command,
    settings_in,
    start,
    unit_path,
    visit,
    way_to_root,
    with_credentials,
)

_WAS_OFF = "# It was disabled.\n"  # Ends the copy of such a unit that is kept to go back to.


class Service:
    """The service as it is, and as it should be. `settings` is None if there is to be none."""

    def __init__(self, root: Path, request: dict[str, Any]) -> None:
        asked, secret = request["service"], request["secret"]
        self._root, self._secret, self._path = root, secret, unit_path()
        # The last unit that worked, for as long as another is on trial. Empty if there was none.
        self._fallback = root / "unit.before"
        kept = settings_in(self._installed())
        if asked and self._path and os.path.lexists(self._path) and not kept:
            raise Failure(
                f"{self._path} is masked, or was written by hand or for another user. To replace "
                f"it, first run `sudo systemctl disable --now packcall && sudo rm {self._path}`."
            )
        self.settings = asked or (kept if kept and is_enabled() else None)
        self.settings = self.settings and with_credentials(root, self.settings, secret)
        self._sudo = way_to_root(request["password"]) if self.settings and self._path else None
        self._may_ask = request["has_password"] and not self._sudo and bool(shutil.which("sudo"))

    def needs_password(self, release: Path | None) -> bool:
        """Whether moving to this release, or to a new one, takes a password from the laptop."""
        plan = self._may_ask and self.plan(release or self._root / "NEW")
        return bool(plan and plan["action"] == "start")

    def registration(self, release: Path) -> dict[str, Any]:
        """What to add to the outcome, once the service's tracker lists it or has failed to."""
        if not self.settings or "tracker" not in self.settings:
            return {}
        tell(step="Waiting for the board to register")
        try:
            await_registration(release, self.settings)
        except Failure as failure:
            remedy = (
                f"The service is running, but has not registered with {self.settings['tracker']}: "
                f"{failure}\nIt keeps trying. Start the tracker, or deploy again with --service "
                "and the tracker's address as the board sees it."
            )
            return {"registered": False, "remedy": remedy}
        return {"registered": True}

    def units(self) -> str:
        """The text of every unit that is running, or may yet."""
        return self._installed() + _read(self._fallback) + _read(self._root / NAME)

    def plan(self, release: Path) -> dict[str, Any] | None:
        if not self.settings:
            return None
        unit, remedy = render(release, self.settings, os.getuid(), Path.home()), None
        if not self._path:
            guard = ["setpriv", "--no-new-privs"] if shutil.which("setpriv") else []
            server = server_command(self._root / "current", self.settings)
            command = shlex.join([*guard, *server])
            remedy = (
                "systemd is not running on the board, so there is no service. Have its init "
                f"system, or an @reboot line in your crontab, run:\n  {command}"
            )
        elif self._is_settled(unit) and is_serving(self._sudo, self.settings):
            return {"action": "keep", "unit": unit, "remedy": None}
        elif self._sudo is None and not self._may_ask:
            copy = shlex.join(["install", "-m644", str(self._root / NAME), str(self._path)])
            remedy = (
                "Changing the service needs root, and sudo is missing or wants a password. Deploy "
                "from a terminal or set PACKCALL_SUDO_PASSWORD, or else run this on the board as "
                f"root:\n  {copy} && "
                "systemctl daemon-reload && systemctl enable packcall && systemctl restart packcall"
            )
        return {"action": "manual" if remedy else "start", "unit": unit, "remedy": remedy}

    def move_to(self, release: Path) -> dict[str, Any] | None:
        if not (plan := self.plan(release)):
            return None
        assert self.settings
        if self._secret:
            write(Path(self.settings["credentials"]), self._secret)
        if plan["action"] == "start":
            tell(step="Starting the service")
            self._replace(plan["unit"], release, self.settings)
        if plan["action"] != "manual":
            (self._root / NAME).unlink(missing_ok=True)
        elif self._path:
            write(self._root / NAME, plan["unit"])
        return plan

    def prune_credentials(self) -> None:
        if self._path:  # Without systemd there is no telling which are in use.
            units = self.units()
            for file in self._root.glob("credentials/*"):
                if file.name not in units:
                    file.unlink()

    def _replace(self, unit: str, release: Path, settings: dict[str, Any]) -> None:
        assert self._path
        assert self._sudo is not None
        if not self._fallback.exists():  # If it does, what is installed never passed its trial.
            old = self._installed()
            write(self._fallback, old + _WAS_OFF if old and not is_enabled() else old)
        try:
            start(self._sudo, self._path, unit)
            await_port(self._sudo, settings["port"])
            visit(release, settings)
        except (Failure, OSError) as failure:
            said = log(self._sudo)
            outcome = self._roll_back(self._sudo, self._path)
            raise Failure(
                f"the service did not come up: {failure}\n"
                + (f"Its log ends:\n{said}\n" if said else "")
                + outcome
            ) from None
        self._fallback.unlink()

    def _roll_back(self, sudo: Root, path: Path) -> str:
        old = _read(self._fallback)
        try:
            if old.endswith(_WAS_OFF):
                disable(sudo)
                load(sudo, path, old.removesuffix(_WAS_OFF))
                outcome = "The old unit is back, and is still disabled."
            elif settings := settings_in(old):
                start(sudo, path, old)
                await_port(sudo, settings["port"])
                outcome = "The old service is running again."
            else:
                remove(sudo, path)
                outcome = "Its unit was removed."
        except Failure as failure:
            return f"Going back failed too ({failure}). See `systemctl status packcall` there."
        self._fallback.unlink()
        return outcome

    def _is_settled(self, unit: str) -> bool:
        return unit == self._installed() and not self._fallback.exists()

    def _installed(self) -> str:
        return _read(self._path) if self._path else ""


def _read(path: Path) -> str:
    with contextlib.suppress(FileNotFoundError, PermissionError):
        return path.read_text("latin-1")
    return ""
