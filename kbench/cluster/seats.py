"""What each worker has, which workers make one pool, and how they divide a host."""

import dataclasses
import math
import platform
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from asv.machine import Machine

from ..system import cgroups, cuda_driver, hardware
from ..system.cores import allowed, as_a_share, within
from ..system.digests import kbench_digest
from ..system.labels import BUILD_SETTINGS, NO_TUNING, LabelRules, tuning_variable
from ..units import counted
from . import parcels

# The variable that hides a host's other devices from a process.
VISIBLE = {
    "gpu": "CUDA_VISIBLE_DEVICES",
    "rocm": "ROCR_VISIBLE_DEVICES",
    "tpu": "TPU_VISIBLE_CHIPS",
}
# Containers have their host's, where host names would differ.
BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


class Card(NamedTuple):
    """A GPU or a TPU chip."""

    identity: str  # The same for every worker of its host.
    mask: str  # Its name in this worker's VISIBLE variable.
    model: str


@dataclasses.dataclass(frozen=True)
class Offer:
    """What a worker says of itself."""

    host: str
    machine: Mapping[str, str]  # As asv describes it.
    cores: Sequence[int]  # Those that it may use. Threads of one core are neighbours.
    device: hardware.Device
    cards: Sequence[Card]
    is_exclusive: bool  # A card admits one process.
    python: str
    packages: Mapping[str, str]  # The versions of JAX and of what it depends on.
    settings: Mapping[str, str]
    kbench: str
    quota: cgroups.Quota = cgroups.NO_QUOTA


@dataclasses.dataclass(frozen=True)
class Kind:
    """What all the seats of a pool have in common."""

    cpu: str
    arch: str
    cores_of_the_host: int
    cores: float  # Less than one under a small quota.
    device: hardware.Device
    python: str

    @property
    def share(self) -> str:
        """Empty for a whole host."""
        return as_a_share(self.cores, self.cores_of_the_host)

    def __str__(self) -> str:
        cores = f"{self.share or counted(int(self.cores), 'core')} of {self.cpu} ({self.arch})"
        return ", ".join(filter(None, [self.device.model, cores, f"Python {self.python}"]))


@dataclasses.dataclass(frozen=True)
class Seat:
    """The part of a host that one worker measures on."""

    offer: Offer
    cores: Sequence[int]
    cards: Sequence[Card]

    @property
    def share_of_host(self) -> float:
        return min(1, len(self.cores) / int(self.offer.machine["num_cpu"]))

    @property
    def share_of_cgroup(self) -> float:
        return min(1, len(self.cores) / min(len(self.offer.cores), self.offer.quota.cores))

    @property
    def variables(self) -> dict[str, str]:
        if len(self.cards) == len(self.offer.cards):
            return {}
        visible = {VISIBLE[self.offer.device.platform]: ",".join(card.mask for card in self.cards)}
        is_tpu = self.offer.device.platform == "tpu"  # libtpu would lock the whole host.
        return visible | ({"ALLOW_MULTIPLE_LIBTPU_LOAD": "1"} if is_tpu else {})


def this_host() -> str:
    return BOOT_ID.read_text() if BOOT_ID.exists() else ""


def own_settings(environ: Mapping[str, str], rules: LabelRules) -> dict[str, str]:
    """Returns those that can move a worker's numbers. Builds and tables are sent."""
    recorded = rules.recorded({**environ, tuning_variable(rules.project): NO_TUNING})
    of_the_client = *BUILD_SETTINGS, VISIBLE["tpu"]
    return {name: value for name, value in recorded.items() if name not in of_the_client}


def _cards(device: hardware.Device, environ: Mapping[str, str]) -> list[Card]:
    if device.platform == "cpu":
        return []
    models = hardware.models(device.platform, environ) or [device.model]
    masks = environ.get(VISIBLE[device.platform], "").replace(",", " ").split()
    masks = masks or list(map(str, range(len(models))))
    if device.platform != "gpu":
        return [Card(mask, mask, models[0]) for mask in masks]
    # Slurm and containers number each job's cards from 0.
    return list(map(Card, cuda_driver.ask(environ).uuids or masks, masks, models))


def offer(environ: Mapping[str, str], rules: LabelRules) -> Offer:
    device = hardware.detect(environ)
    return Offer(
        this_host(),
        Machine.get_defaults(),
        allowed(),
        device,
        _cards(device, environ),
        device.platform == "gpu" and cuda_driver.ask(environ).is_exclusive,
        platform.python_version(),
        parcels.jax_versions(),
        own_settings(environ, rules),
        kbench_digest(),
        cgroups.cpu_quota(),
    )


def _kind(offer: Offer, cores: float, cards: Sequence[Card]) -> Kind:
    device, machine = offer.device, offer.machine
    if len(cards) < len(offer.cards) or device.count:
        device = dataclasses.replace(device, model=hardware.counted([card.model for card in cards]))
    return Kind(
        machine["cpu"], machine["arch"], int(machine["num_cpu"]), cores, device, offer.python
    )


def _identities(cards: Iterable[Card]) -> list[str]:
    return [card.identity for card in cards]


def commonest_kind(offers: Sequence[Offer]) -> Kind:
    """Workers that have the same cores, quota or cards get equal parts of them."""
    kinds = []
    for one in offers:
        on_its_host = [other for other in offers if other.host == one.host]
        on_cores = sum(other.cores == one.cores for other in on_its_host)
        on_cards = sum(_identities(other.cards) == _identities(one.cards) for other in on_its_host)
        on_quota = sum(other.quota == one.quota for other in on_its_host)
        its_quota = max(one.quota.cores / on_quota, min(1, one.quota.cores))
        cores = within(max(1, len(one.cores) // on_cores), its_quota)
        kinds.append(_kind(one, cores, one.cards[: max(1, len(one.cards) // on_cards)]))
    return max(kinds, key=lambda kind: (kinds.count(kind), kind.cores, str(kind)))


def seat(offer: Offer, kind: Kind, occupied: Collection[Seat]) -> Seat | str:
    """Returns a seat of that kind beside the occupied ones, or the reason why there is none."""
    beside = [other for other in occupied if other.offer.host == offer.host]
    used_cores = {core for other in beside for core in other.cores}
    used_cards = {identity for other in beside for identity in _identities(other.cards)}
    count = kind.device.count or len(offer.cards)
    cores = [core for core in offer.cores if core not in used_cores][: math.ceil(kind.cores)]
    on_quota = 1 + sum(other.offer.quota == offer.quota for other in beside)
    has_cores = len(cores) >= kind.cores and on_quota * kind.cores <= offer.quota.cores
    cards = [card for card in offer.cards if card.identity not in used_cards][:count]
    most = within(min(len(offer.cores), math.ceil(kind.cores)), offer.quota.cores)
    at_best = _kind(offer, most, cards or offer.cards[:count])
    if at_best != kind:
        return f"it has {at_best}, and the pool has {kind}"
    if not has_cores or len(cards) < count:
        return f"other workers use its {'devices' if has_cores else 'cores'}"
    return Seat(offer, cores, cards)


def differences(offered: Mapping[str, str], wanted: Mapping[str, str], names: Iterable[str]) -> str:
    """Returns words such as "jax 0.10.1 in the place of 0.10.2"."""
    return "; ".join(
        f"{name} {offered.get(name, '(none)')} in the place of {wanted.get(name, '(none)')}"
        for name in sorted(names)
        if offered.get(name) != wanted.get(name)
    )
