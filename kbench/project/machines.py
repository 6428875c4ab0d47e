"""Which entry of ~/.asv-machine.json describes this host.

asv takes a lone entry for any host's, which misfiles a second node that shares the home folder.
Host names change too, and an entry's text is free. So a file beside asv's keeps the hardware that
each entry was used on, and the entry that each host uses. asv would copy any extra key of its own
file into every result.
"""

import hashlib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from asv import util
from asv.machine import Machine, MachineCollection

from .log import notify
from .settings import Settings

# It outlives a change of host name. Without it, hosts are told apart by their hardware alone.
MACHINE_ID = Path("/etc/machine-id")
VERSION = 1

Entry = Mapping[str, Any]


def _hardware(entry: Entry) -> str:
    """Without the memory, whose size moves with the kernel's version."""
    return f"{entry.get('num_cpu')} x {entry.get('cpu')} ({entry.get('arch')})"


def _digest(text: str) -> str:
    return hashlib.sha256(f"kbench {text}".encode()).hexdigest()[:16]


def _read(path: Path, version: int) -> dict[str, Any]:
    return util.load_json(str(path), version) if path.is_file() else {}


class _Registry:
    def __init__(self, path: str | None, settings: Settings) -> None:
        self._path = Path(path or MachineCollection.get_machine_file_path())
        self._hosts_path = self._path.with_suffix(".hosts.json")
        self.entries = _read(self._path, MachineCollection.api_version)
        known = _read(self._hosts_path, VERSION)
        # By an entry's name, and by a host's digest. A deleted entry is forgotten.
        hardware, names = known.get("hardware", {}), known.get("names", {})
        self.hardware = {name: kind for name, kind in hardware.items() if name in self.entries}
        self._names = {host: name for host, name in names.items() if name in self.entries}
        self.detected = Machine.get_defaults()
        self.ours = _hardware(self.detected)
        self._hostname = Machine.get_unique_machine_name()
        identity = MACHINE_ID.read_text() if MACHINE_ID.exists() else ""
        # A cluster's nodes often boot from one image, and so have one ID.
        self._host = _digest(self.ours + identity + settings.get("SLURMD_NODENAME"))
        self._as_named = _digest(self._host + self._hostname)

    def fits(self, name: str) -> bool:
        return bool(self.hardware.get(name, self.ours) == self.ours)

    def usual_name(self) -> str:
        hostname = self._hostname
        for name in (self._names.get(self._as_named), hostname, self._names.get(self._host)):
            if name and name in self.entries and self.fits(name):
                return str(name)
        if len(self.entries) == 1 and not self._names:  # Plain asv wrote it, on a host unknown.
            ((name, entry),) = self.entries.items()
            if self.hardware.get(name, _hardware(entry)) == self.ours:
                return name
        return f"{hostname}-{_digest(self.ours)[:6]}" if hostname in self.entries else hostname

    def save(self, machine: Machine, as_usual: bool, described: bool) -> None:
        name = vars(machine)["machine"]
        MachineCollection.save(name, vars(machine), _path=str(self._path))
        names = dict(self._names)
        if as_usual and name == self._hostname:  # Any other host that took it for its own erred.
            names = {host: known_as for host, known_as in names.items() if known_as != name}
        if as_usual or not (self.entries.keys() - {name} or names):
            names[self._host] = name
        if described:
            names[self._as_named] = name
        known = {"hardware": self.hardware | {name: self.ours}, "names": names}
        util.write_json(str(self._hosts_path), known, VERSION)


def load(
    settings: Settings,
    interactive: bool = False,
    force_interactive: bool = False,
    _path: str | None = None,
    machine_name: str | None = None,
    use_defaults: bool = False,
    **details: str,
) -> Machine:
    """Returns this host's machine. Only `asv machine` asks questions, or gives `details`."""
    registry, machine = _Registry(_path, settings), Machine()
    name = machine_name or details.get("machine") or registry.usual_name()
    if machine_name and not registry.fits(name):
        raise util.UserError(
            f"the machine {name!r} has {registry.hardware[name]}, and this host has "
            f"{registry.ours}; give --machine another name, or, if its hardware has changed, "
            f"run `asv machine --machine {name}`"
        )
    stored = registry.entries.get(name) if registry.fits(name) else None
    vars(machine).update(stored or registry.detected | {"machine": name}, **details)
    if force_interactive:
        vars(machine).update(Machine.generate_machine_file(use_defaults))
    elif registry.entries and not (stored or machine_name or details):
        notify(
            f"This host is new, so its results go under {name!r}. If it is "
            f"{' or '.join(map(repr, registry.entries))}, say so with `asv machine --machine NAME`"
        )
    registry.save(machine, as_usual=not machine_name, described=force_interactive or bool(details))
    return machine


def of_a_pool(detected: Entry, name: str | None, results_dir: Path) -> Machine:
    """A cluster's hosts come and go, so its results are filed under their hardware."""
    words = re.findall(r"[A-Za-z0-9]+", re.sub(r"\(\w+\)", "", detected["cpu"] or detected["arch"]))
    name = name or "-".join(["pool", *words, f"x{detected['num_cpu']}"])
    stored = _read(Path(results_dir, name, "machine.json"), Machine.api_version)
    if stored and _hardware(stored) != _hardware(detected):
        raise util.UserError(
            f"the machine {name!r} has {_hardware(stored)}, and the pool has "
            f"{_hardware(detected)}; give --machine another name"
        )
    machine = Machine()
    vars(machine).update(stored or {**detected, "machine": name})
    return machine
