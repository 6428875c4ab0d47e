"""No secret, and no value that is not known to be harmless, is stored, printed or sent."""

import hashlib
import json

import pytest

from kbench.cluster.messages import travelling_variables
from kbench.model.arms import Arm
from kbench.project.settings import Settings
from kbench.system import privacy
from kbench.system.hardware import Device
from kbench.system.labels import LabelRules

SECRETS = {"TOY_API_KEY": "made-up-secret-123", "JAX_SOMETHING_TOKEN": "made-up-secret-789"}
FAILING = """
def track_leak():
    raise OSError(f"{os.environ['TOY_API_KEY']} does not open {os.path.expanduser('~')}/x")
"""


@pytest.fixture(autouse=True)
def home(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))


def labels(listed=(), **shell):
    return LabelRules("toy", listed).labels(Device("cpu"), shell)


def test_a_secret_leaves_no_trace_and_begins_no_series():
    assert labels(**SECRETS, XLA_AUTH="x", TOY_DB_PASSWORD="x") == {"KBENCH_DEVICE": "cpu"}


@pytest.mark.parametrize("name", ["TOY_MODE", "JAX_SOMETHING", "XLA_SERVER", "TOY_MAX_TOKENS"])
def test_an_unknown_setting_keeps_results_apart_by_a_keyed_digest(name, monkeypatch, tmp_path):
    first = labels(**{name: "made-up"})
    assert "made-up" not in str(first)
    assert first == labels(**{name: "made-up"}) != labels(**{name: "other"})
    assert (tmp_path / ".asv-machine.key").stat().st_mode & 0o077 == 0
    (tmp_path / "guesser").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "guesser"))
    assert set(labels(**{name: "made-up"}).values()) & set(first.values()) == {"cpu"}


def test_a_listed_setting_has_the_labels_of_stored_results():
    shell = {"FLAVOUR": "mild", "JAX_LEGACY_PRNG_KEY": "allow", "TOY_MODE": "fast"}
    digest = hashlib.sha256(repr(shell).encode()).hexdigest()[:8]
    assert labels(("TOY_MODE", "FLAVOUR"), **shell) == {
        "KBENCH_DEVICE": "cpu",
        "KBENCH_SETTINGS": digest,
        **shell,
    }


def test_no_secret_travels_to_a_worker():
    given = {"TOY_MODE": "fast", "ASV_TOKEN": "made-up", **SECRETS}
    sent = travelling_variables(
        Arm("", "python", given, declared=("TOY_API_KEY",)), Settings(), LabelRules("toy")
    )
    assert sent["TOY_MODE"] == "fast"
    assert "made-up" not in str(sent)


@pytest.mark.parametrize(
    ("message", "published"),
    [
        ("bad key made-up-secret-123", "bad key $TOY_API_KEY"),
        ("no route to db.internal:5432", "no route to $DATABASE"),
        ("No such file: '/home/a b/data/x.npy'", "No such file: '…/x.npy'"),
        ("/home/ann/src/a.cc:3: error: no", "…/a.cc:3: error: no"),
        ("GET https://ann:pw@host/a/b?sig=1 failed", "GET https://***@host/a/b?*** failed"),
        ("login(password='hunter 2', user=3)", "login(password=***, user=3)"),
        ("refused ghp_a1B2c3D4e5F6g7H8i9J0k", "refused ***"),
        *(
            (harmless, harmless)
            for harmless in (
                "WrongResultError: 3/4 of float8_e4m3fn[2,128] differ, at 1 GB/s",
                "kernellib/ops/rope/api.py:12: rope_llama3_8b_bfloat16_4096",
                "KeyError: 'a'",
            )
        ),
    ],
)
def test_a_published_message(message, published):
    assert privacy.publishable(message, SECRETS | {"DATABASE": "db.internal:5432"}) == published


@pytest.mark.parametrize("piece", ["x", "a-", "1", "a='", "://"])
def test_a_huge_message_is_cleaned_to_its_end(piece):
    """A pattern that started again at every character would take hours."""
    assert privacy.publishable(f"{piece * 200_000} made-up-secret-123", SECRETS).endswith("KEY")


def everything_in(*folders):
    paths = [path for folder in folders for path in folder.rglob("*")]
    texts = [path.read_text(errors="replace") for path in paths if path.is_file()]
    return "\n".join([*map(str, paths), *texts])


def configure(toy, **keys):
    path = toy.path / "asv.conf.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))


def test_nothing_private_is_stored_printed_or_published(toy):
    toy.append("benchmarks/suite.py", FAILING)
    configure(toy, matrix={"env_nobuild": {"HUB_TOKEN": ["made-up-secret-456"]}})
    toy.step()
    log = toy.run("asv", "run", "HEAD^!", "-e", "-b", "track", expect=2, **SECRETS, TOY_A="made-up")
    log += toy.run("asv", "publish")
    assert "made-up-secret" not in log
    published = everything_in(toy.path / ".asv/results", toy.path / ".asv/html")
    assert "made-up" not in published
    assert "OSError: $TOY_API_KEY does not open …/x" in published
    assert str(toy.shared) not in published


def test_a_secret_that_is_already_stored_is_named_and_left_out(toy):
    toy.step()
    toy.run("asv", "run", "HEAD^!", "-b", "track")
    (path,) = toy.path.glob(".asv/results/*/*-*.json")
    stored = json.loads(path.read_text())
    stored["env_vars"] |= {**SECRETS, "KBENCH_SETTINGS": "12345678", "KBENCH_TOY_URL_1": "made-up"}
    stored["env_name"] += "-TOY_API_KEYmade-up-secret-123"
    path.unlink()
    path.with_name(f"{path.name[:8]}-{stored['env_name']}.json").write_text(json.dumps(stored))
    log = toy.run("asv", "publish")
    assert f"{path.stem}-*.json holds the value of TOY_API_KEY, JAX_SOMETHING_TOKEN, TOY_URL" in log
    log += toy.run("asv", "show", "HEAD") + toy.run("asv", "compare", "HEAD", "HEAD")
    assert "made-up" not in log + everything_in(toy.path / ".asv/html")
    assert '"ok",8' in (toy.path / ".asv/html/results.csv").read_text()


def test_a_secret_cannot_be_listed(toy):
    configure(toy, kbench={"settings": ["TOY_API_KEY"]})
    toy.step()
    assert "has TOY_API_KEY, whose name says" in toy.run("asv", "run", "HEAD^!", expect=1)
