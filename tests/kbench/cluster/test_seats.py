"""Which workers make a pool, and how they divide their hosts. No cluster runs here."""

import dataclasses
import os
import subprocess
import sys

import pytest

from kbench import cli
from kbench.cluster import connection, replay, seats
from kbench.errors import KbenchError
from kbench.measure.runner import LocalRunner
from kbench.model.cases import Case
from kbench.project import machines
from kbench.system.cgroups import Quota
from kbench.system.hardware import Device
from tests.kbench import cuda
from tests.kbench.stand_in import host_of, project_of

MACHINE = {"cpu": "Intel(R) Xeon(R) 8480", "arch": "x86_64", "num_cpu": "16", "machine": "node1"}


def offer(host="a", cores=range(16), **machine):
    own = MACHINE | machine
    return seats.Offer(host, own, list(cores), Device("cpu"), [], False, "3.12.1", {}, {}, "")


def seated(*offers):
    """The pool's kind, and each worker's seat or the reason why it has none."""
    kind, found = seats.commonest_kind(offers), []
    for each in offers:
        found.append(seats.seat(each, kind, [x for x in found if isinstance(x, seats.Seat)]))
    return kind, found


def test_workers_on_the_same_cores_divide_them():
    kind, found = seated(*[offer()] * 3, *[offer("b")] * 3)
    assert kind.share == "5 of 16 cores"
    assert [x.cores[0] for x in found] == [0, 5, 10] * 2


def test_whole_hosts_have_no_label_and_slurms_parts_keep_their_cores():
    assert seated(offer("a"), offer("b"))[0].share == ""
    kind, found = seated(offer(cores=range(4)), offer(cores=range(8, 12)))
    assert (kind.share, [x.cores for x in found]) == (
        "4 of 16 cores",
        [[0, 1, 2, 3], [8, 9, 10, 11]],
    )


def pod(cores, group):
    return dataclasses.replace(offer(), quota=Quota(cores, group))


def test_workers_divide_the_quota_that_they_share():
    kind, found = seated(*[pod(4.5, 1)] * 2, *[pod(4.5, 2)] * 2)
    assert kind.share == "2 of 16 cores"
    assert [x.cores for x in found] == [[0, 1], [2, 3], [4, 5], [6, 7]]
    assert found[0].share_of_cgroup == pytest.approx(2 / 4.5)
    assert seats.seat(pod(4.5, 1), kind, found) == "other workers use its cores"


def test_a_fraction_of_a_core_is_a_kind_of_its_own():
    kind, found = seated(pod(0.5, 1), pod(0.5, 2), offer("b"))
    assert (kind.share, [x.cores for x in found[:2]]) == ("0.5 of 16 cores", [[0], [1]])
    assert "it has 1 of 16 cores" in found[2]
    assert "it has 0.5 of 16 cores" in seated(offer("b"), offer("c"), pod(0.5, 1))[1][2]


@pytest.mark.parametrize(
    ("odd", "reason"),
    [
        (offer("c", cpu="EPYC"), "it has 16 cores of EPYC"),
        (offer("c", range(8)), "it has 8 of 16 cores"),
        (dataclasses.replace(offer("c"), python="3.12.9"), "Python 3.12.9, and the pool"),
        (offer("a", range(1, 17)), "other workers use its cores"),
    ],
)
def test_a_worker_that_differs_has_no_seat(odd, reason):
    _, found = seated(offer("a"), offer("b"), odd)
    assert [len(x.cores) for x in found[:2]] == [16, 16]
    assert reason in found[2]


@pytest.fixture
def gpu_worker(tmp_path):
    driver = cuda.driver(tmp_path / "driver", *[cuda.H100] * 4) | {"KBENCH_DEVICE": "gpu"}

    def describe(**variables):
        described = seats.offer(driver | variables, project_of(project="toy").rules)
        return dataclasses.replace(described, machine=MACHINE, cores=list(range(16)))

    return describe


def test_each_worker_gets_cards_of_its_own(gpu_worker):
    kind, found = seated(*[gpu_worker()] * 4)
    assert (kind.device.model, kind.share) == ("1x NVIDIA H100", "4 of 16 cores")
    assert [x.variables["CUDA_VISIBLE_DEVICES"] for x in found] == list("0123")
    assert seated(gpu_worker())[0].device == gpu_worker().device

    _, found = seated(*[gpu_worker(CUDA_VISIBLE_DEVICES="3,1")] * 3)
    assert [x.variables["CUDA_VISIBLE_DEVICES"] for x in found[:2]] == ["3", "1"]
    assert found[2] == "other workers use its devices"


def test_cards_are_told_apart_by_the_driver_and_not_by_their_numbers(gpu_worker):
    names = "0", "1", "MIG-1"
    _, found = seated(*(gpu_worker(CUDA_VISIBLE_DEVICES=name) for name in names))
    assert [getattr(x, "variables", x) for x in found] == [{}, {}, "other workers use its devices"]


def test_a_pool_is_named_for_its_hardware_and_keeps_its_description(tmp_path):
    machine = machines.of_a_pool(MACHINE | {"os": "Linux 6.1"}, None, tmp_path)
    assert machine.machine == "pool-Intel-Xeon-8480-x16"
    machine.save(str(tmp_path))
    later = MACHINE | {"os": "Linux 6.2", "machine": "node2"}
    assert vars(machines.of_a_pool(later, None, tmp_path)) == vars(machine)
    with pytest.raises(Exception, match="give --machine another name"):
        machines.of_a_pool(MACHINE | {"cpu": "EPYC"}, machine.machine, tmp_path)


@pytest.mark.parametrize("address", ["tcp://127.0.0.1:1", "localhost:1", "ws://[::1]:1", "node:1"])
def test_every_address_needs_tls(address, monkeypatch):
    monkeypatch.setattr("distributed.Client", None)  # So that nothing could be contacted.
    with pytest.raises(KbenchError, match="needs Dask's TLS"), connection.to_scheduler(address):
        pass
    assert connection.is_safe("tls://node:1")


@pytest.mark.parametrize(
    ("flags", "variables", "cause"),
    [
        (["--workers=9999"], {}, "9999 workers need a core each, and this machine has"),
        ([], {"KBENCH_WORKERS": "two"}, "KBENCH_WORKERS is 'two'; it must be a whole number"),
        (["--workers=1"], {"KBENCH_WAIT": "-1"}, "KBENCH_WAIT is '-1'"),
        ([], {"KBENCH_WORKERS": "1", "KBENCH_SCHEDULER": "localhost:1"}, "not both"),
        (["--scheduler=localhost"], {}, "localhost has no port; write it as tls://127.0.0.1:8786"),
    ],
)
def test_bad_input_is_one_line(toy, flags, variables, cause):
    toy.step()
    (line,) = toy.run("kbench", "compare", "HEAD", *flags, expect=2, **variables).splitlines()
    assert cause in line


def test_dask_is_not_imported_unasked():
    modules = ", ".join(f"kbench.{command.module}" for command in cli.COMMANDS.values())
    program = f"import sys, {modules}; assert not {{'dask', 'distributed'}} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", program], check=True, env=os.environ)


def test_an_accelerators_families_are_dealt_into_few_tasks():
    about = {"type": "time", "harness": {"shared_axes": []}}
    cases = [Case(f"m.Class{number}.time_it", about=about) for number in range(20)]
    host = host_of(None, "gpu")
    assert list(map(len, LocalRunner(host).batches(cases))) == [20]

    class OfThreeWorkers(LocalRunner):
        workers = 3

    assert list(map(len, OfThreeWorkers(host).batches(cases))) == [4, 4, 3, 3, 3, 3]


def test_a_replay_is_bounded_by_the_client_and_the_longest_task():
    wave = replay.Wave(10, [2, 0, 0, 0], [("a", 3), ("b", 8), ("c", 4), ("d", 3)])
    assert [wave.seconds_on(count) for count in (1, 2, 3, 512)] == [30, 22, 20, 20]


@pytest.mark.parametrize("damage", [None, "{", '{"waves": [{"tasks": 1}]}'])
def test_a_log_gives_the_next_run_its_times(tmp_path, damage):
    (first := replay.TaskLog(path := tmp_path / "tasks.json")).begin()
    first.add("a", 5, 2), first.add("b", 1, 0), first.write()
    if damage:
        path.write_text(damage)
        with pytest.raises(KbenchError, match="cannot read"):
            replay.read(path)
    assert replay.TaskLog(path).last_seconds == ({} if damage else {"a": 3, "b": 1})
