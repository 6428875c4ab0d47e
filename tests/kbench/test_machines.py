"""Which machine a result is filed under. Hosts are stand-ins that share one home folder."""

import json
import platform

import pytest
from asv import util
from asv.commands.machine import Machine as MachineCommand
from asv.machine import Machine

from kbench import plugin
from kbench.project import machines


@pytest.fixture
def on(tmp_path, monkeypatch):
    plugin.setup()
    uname = platform.uname()
    monkeypatch.delenv("SLURMD_NODENAME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(machines, "MACHINE_ID", tmp_path / "machine-id")
    notices = []
    monkeypatch.setattr(machines, "notify", notices.append)

    def on(hostname, cpu, identity=None, machine=None, describe=None):
        """The name and CPU of a run there, or of `asv machine` with the flags in `describe`."""
        monkeypatch.setattr(platform, "uname", lambda: uname._replace(node=hostname))
        monkeypatch.setattr(util, "get_cpu_info", lambda: cpu)
        machines.MACHINE_ID.write_text(hostname if identity is None else identity)
        if describe is not None:
            MachineCommand.run(**Machine.get_defaults() | describe, yes=True)
        found = Machine.load(machine_name=machine, interactive=True)
        assert vars(found).keys() == Machine.get_defaults().keys(), "asv stores each with a result"
        return found.machine, found.cpu

    def stored_earlier(name, cpu):
        entry = Machine.get_defaults() | {"machine": name, "cpu": cpu}
        (tmp_path / ".asv-machine.json").write_text(json.dumps({name: entry, "version": 1}))

    on.notices, on.stored_earlier = notices, stored_earlier
    return on


@pytest.mark.parametrize("second_cpu", ["Zen 3", "Xeon"])
def test_a_second_node_has_its_own_name_and_cpu(on, second_cpu):
    for _ in range(2):
        assert on("node1", "Zen 3") == ("node1", "Zen 3")
        assert on("node2", second_cpu) == ("node2", second_cpu)
    assert len(on.notices) == 1


@pytest.mark.parametrize("identity", ["the laptop's", ""])
def test_a_host_keeps_its_name_when_its_hostname_changes(on, identity):
    assert on("home", "M3", identity) == ("home", "M3")
    assert on("home", "M3", identity, machine="trial") == ("trial", "M3")
    assert on("dhcp-17", "M3", identity) == ("home", "M3")
    assert on.notices == []


def test_an_earlier_lone_entry_goes_on_under_another_hostname(on):
    on.stored_earlier("desk", "Zen 3")
    assert on("dhcp-17", "Zen 3", "a") == on("dhcp-18", "Zen 3", "a") == ("desk", "Zen 3")
    assert on("node2", "Zen 3") == ("node2", "Zen 3")


def test_an_earlier_lone_entry_is_not_taken_for_another_cpu(on):
    on.stored_earlier("node1", "Zen 3")
    assert on("node2", "Xeon") == ("node2", "Xeon")
    assert on("node1", "Zen 3") == ("node1", "Zen 3")


def test_an_earlier_entry_in_free_text_is_asked_about_and_can_go_on(on):
    on.stored_earlier("desk", "my fast one")
    assert on("dhcp-17", "Zen 3", "a") == ("dhcp-17", "Zen 3")
    assert "If it is 'desk'" in on.notices[0]
    assert on("dhcp-17", "Zen 3", "a", describe={"machine": "desk"}) == ("desk", "my fast one")


def test_a_description_in_free_text_is_kept(on):
    mine = {"machine": "desk", "cpu": "my fast one"}
    assert on("host", "Zen 3", "a", describe=mine) == ("desk", "my fast one")
    assert on("dhcp-17", "Zen 3", "a") == ("desk", "my fast one")
    assert on("node2", "Xeon", describe={"ram": "1"}) == ("node2", "Xeon")


def test_equal_nodes_may_share_a_name_and_another_cpu_may_not(on):
    for node in ("node1", "node2"):
        assert on(node, "Zen 3", machine="pool") == ("pool", "Zen 3")
    with pytest.raises(util.UserError, match=r"'pool' has .*Zen 3.*this host has .*Xeon"):
        on("node3", "Xeon", machine="pool")
    assert on("node1", "Zen 3", machine="pool") == ("pool", "Zen 3")
    assert on("node3", "Xeon", describe={"machine": "pool"}) == ("pool", "Xeon")


def test_one_hostname_on_two_cpus_is_two_machines(on):
    first, second = on("localhost", "Zen 3"), on("localhost", "Xeon")
    assert (first, second[1]) == (("localhost", "Zen 3"), "Xeon")
    assert second[0] != first[0]
    assert (on("localhost", "Zen 3"), on("localhost", "Xeon")) == (first, second)


def test_nodes_that_boot_from_one_image_are_told_apart(on, monkeypatch):
    on("node1", "Zen 3", "image")
    on("node2", "Zen 3", "image", describe={"machine": "node2"})
    assert [on(node, "Zen 3", "image")[0] for node in ("node1", "node2")] == ["node1", "node2"]
    monkeypatch.setenv("SLURMD_NODENAME", "node3")
    assert on("node3", "Zen 3", "image")[0] == "node3"


def test_a_node_gets_its_name_back_from_an_equal_one_that_ran_first(on):
    on.stored_earlier("node1", "Zen 3")
    on("node2", "Zen 3")
    assert [on(node, "Zen 3")[0] for node in ("node1", "node2")] == ["node1", "node2"]
