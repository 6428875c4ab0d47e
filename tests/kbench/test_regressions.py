"""`kbench regressions` on what real asv has stored."""

import json
import re

import pytest

from tests.kbench.toy import SIZE, WORK


@pytest.mark.slow
def test_what_is_open_is_listed_until_it_is_accepted(toy):
    toy.step()
    undone, slower = toy.step(b=2), toy.step(a=2, size=9)
    again = toy.step(a=3, size=9)
    assert "there are no results" in toy.run("kbench", "regressions", expect=2)
    toy.run("asv", "run", "HEAD~9..HEAD")
    toy.calls()

    text = toy.run("kbench", "regressions", "--json=../open.json", expect=1)
    found = json.loads((toy.path.parent / "open.json").read_text())["regressions"]
    assert [(x["at"], x["benchmark"]) for x in found] == [
        (again, WORK),
        (slower, WORK),
        (slower, SIZE),
    ]
    assert (found[2]["a"], found[2]["b"], found[2]["after"]) == (8, 9, undone)
    assert re.search(r"2 slowdowns: .*\n.* In 2 compared times, a slowdown of 1\d% would", text)
    assert "no cause was found" in text
    assert toy.calls() == []
    assert "1 slowdown: " in toy.run("kbench", "regressions", "HEAD^!", expect=1)
    toy.run("kbench", "regressions", f"{undone}^!")

    newer, older = re.findall(r"To accept it: (.*)", text)
    toy.run(*older.split())
    assert slower[:8] + " a=" not in toy.run("kbench", "regressions", expect=1)
    assert toy.regressions() == {(f"{WORK}('a')", again)}
    toy.run(*newer.split())
    assert "Nothing is slower, failing or lost." in toy.run("kbench", "regressions")
    assert toy.regressions() == set()


def test_a_failure_and_a_broken_head_are_open_too(toy):
    toy.step()
    failing = toy.step(a="'text'")
    toy.step(broken=True)
    toy.run("asv", "run", "HEAD~9..HEAD", expect=2)
    text = toy.run("kbench", "regressions", expect=1)
    assert re.search(
        rf"1 case failing since {failing[:8]} .*\n.*\n +{WORK}\('a'\): TypeError", text
    )
    assert re.search(r"1 case failing, \w{8} does not build\.", text)
