"""`kbench blame` through real asv, on the toy whose clock is made up."""

import json
import zipfile

import pytest

from kbench.errors import KbenchError
from kbench.history.blame import timelines
from tests.kbench.scratch import git
from tests.kbench.stand_in import project_of
from tests.kbench.toy import SIZE, WORK


def blame(toy, commits, *flags, expect=1, **variables):
    files = "--json=../blame.json", "--markdown=../blame.md"
    ends = commits[0], commits[-1]
    text = toy.run("kbench", "blame", *ends, *files, *flags, expect=expect, **variables)
    document = json.loads((toy.path.parent / "blame.json").read_text())
    named = {
        (commits.index(each["at"]), each["params"].get("kind", each["benchmark"]))
        for each in document["culprits"]
    }
    return named, document, text


@pytest.mark.slow
def test_a_slowdown_that_was_undone_between_two_probes_is_found(toy):
    commits = [toy.step(a=2 if n == 3 else 1, size=8 + 8 * (n >= 7)) for n in range(12)]
    named, document, text = blame(toy, commits)
    assert named == {(3, "a"), (7, SIZE)}
    assert document["culprits"][1]["ratio"] == 2
    assert "no cause was found" in text
    assert commits[7][:8] in (toy.path.parent / "blame.md").read_text()
    named, _, text = blame(toy, commits, "--budget=0.001", "-b", WORK, expect=3)
    assert "10 commits of 12 went unmeasured" in text


def test_wrong_use_and_nothing_to_judge(toy):
    first, second = toy.step(), toy.step(broken=True)
    assert "is not an ancestor" in toy.run("kbench", "blame", second, first, expect=2)
    assert "no case ran at two points" in toy.run("kbench", "blame", first, second, expect=3)
    assert "no benchmark matches" in toy.run("kbench", "blame", first, second, "-bx$", expect=3)


@pytest.mark.slow
def test_a_good_commit_on_a_merged_branch_blames_only_its_descendants(toy):
    toy.step()
    git(toy.path, "checkout", "-qb", "side")
    good = toy.step(a=0.5)
    git(toy.path, "checkout", "-q", "trunk")
    toy.commit("Without the speed-up")
    git(toy.path, "merge", "-q", "--no-edit", "side")
    assert "0 culprits among 2 commits" in toy.run("kbench", "blame", good, "HEAD", "-b", WORK)


def test_releases_come_from_the_index_in_order(monkeypatch):
    listed = ["0.12.1", "0.11.2", "0.10.2", "0.9.0.1", "0.9.0", "0.8.0"]
    monkeypatch.setattr(timelines, "_published", lambda *_: listed)
    monkeypatch.setattr(timelines, "jax_environments", lambda project, spec, names: names)
    found = timelines.releases_between(project_of(), None, "0.9.0", "0.11.2")
    assert list(found) == ["0.9.0", "0.9.0.1", "0.10.2", "0.11.2"]
    for ends, cause in [(("0.9.0", "0.9.7"), "has no JAX 0.9.7"), (("0.10.2", "0.9.0"), "older")]:
        with pytest.raises(KbenchError, match=cause):
            timelines.releases_between(project_of(), None, *ends)


def publish(index, name, version, files):
    """A stand-in for one of JAX's wheels, on an index in a folder."""
    about = {
        "METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
        "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "RECORD": "",
    }
    (index / name).mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(index / name / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        for path, text in {f"{name}-{version}.dist-info/{k}": x for k, x in about.items()}.items():
            wheel.writestr(path, text)
        for path, text in files.items():
            wheel.writestr(path, text)
    links = (f'<a href="{path.name}">x</a>' for path in (index / name).glob("*.whl"))
    (index / name / "index.html").write_text(f"<!DOCTYPE html>{''.join(links)}")


@pytest.mark.slow
def test_a_nightly_jax_is_blamed_without_building_the_project(toy):
    index, versions = toy.path.parent / "index", [f"0.9.99.dev2026120{day}" for day in (1, 2, 3)]
    for version, size in zip(versions, (1, 2, 2), strict=True):
        files = {
            "jax/__init__.py": f"SIZE = {size}",
            "jax/_src/compiler.py": "compile_or_get_cached = 0",
        }
        publish(index, "jax", version, files)
        publish(index, "jaxlib", version, {})
    (toy.path / "benchmarks/suite.py").write_text("import jax\ndef track_size(): return jax.SIZE")
    toy.step(broken=True)
    named, document, text = blame(toy, versions, "--jax", KBENCH_NIGHTLY_INDEX=index.as_uri())
    assert named == {(1, SIZE)}
    (cause,) = document["culprits"][0]["causes"]
    assert cause["text"].startswith(f"jax {versions[0]} -> {versions[1]}; jaxlib ")
    assert "does not build" not in text
