"""What every op must bring, and what the docs and the configurations have to agree on."""

import ast
import configparser
import json
import re
from pathlib import Path

import pytest

from benchmarks import workloads
from kbench.peers.commands.check import TELLING_BYTES
from kernellib.registry import OPS, ops_called_by
from tests.kernellib.cases import CASES
from tools import api_reference

ROOT = Path(__file__).parents[1]
PACKAGES = ("kernellib", "kbench", "benchmarks")
SOURCES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for package in PACKAGES
    for path in sorted((ROOT / package).rglob("*.py"))
}


def test_kbench_names_no_op_and_no_tuned_implementation():
    names = "|".join([*workloads.TYPES, *OPS, "mosaic_[tg]pu", "ragged_dot"])
    files = (x for x in (ROOT / "kbench").rglob("*.*") if x.suffix != ".pyc")
    assert [str(x) for x in files if re.search(rf"(?<!\.)\b({names})\b", x.read_text())] == []


def test_every_mention_of_the_oldest_jax_agrees_with_setup_cfg():
    (settings := configparser.ConfigParser()).read(ROOT / "setup.cfg")
    (oldest,) = re.findall(r"jax>=([\d.]+)", settings["options"]["install_requires"])
    assert f'"jaxlib=={oldest};' in (ROOT / "pyproject.toml").read_text()
    ours, static = (json.loads(x.read_text()) for x in sorted(ROOT.glob("asv.*conf.json")))
    assert ours["matrix"]["req"] == static["matrix"]["req"]
    assert ours["matrix"]["req"]["jax"][0] == oldest


def test_the_api_reference_is_current():
    assert api_reference.PAGE.read_text() == api_reference.text(), "run `make docs`"


def test_every_link_in_the_docs_leads_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / file if file else page
            assert target.exists(), (page.name, file)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                slugs = [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings]
                assert anchor in slugs, (page.name, file, anchor)


@pytest.fixture(scope="module")
def exercised():
    """The ops that the shared test cases call, and those that each kind of workload calls."""
    found = {"a shared case": set(), "a large workload": set()}
    for case in CASES.values():
        found["a shared case"] |= ops_called_by(case.function("xla"), *case.args)
    for workload in workloads.load(None):
        used = ops_called_by(workload.function("xla"), *workload.arguments())
        found.setdefault(workload.use, set()).update(used)
        if workload.large and workload.bytes_moved() >= TELLING_BYTES:
            found["a large workload"] |= used
    return found


@pytest.mark.parametrize("op", OPS)
def test_an_op_leaves_nothing_out(op, exercised):
    functions = OPS[op].functions.values()
    assert functions, "kernellib/__init__.py exports nothing of it"
    assert any(">>>" in (x.__doc__ or "") for x in functions), "no docstring has an example"
    for implementation in ("xla", "native"):
        assert implementation in OPS[op].implementations, f"it has no {implementation}.py"
    assert op in exercised["a shared case"], "no test file in tests/kernellib/ops has CASES for it"
    for use in ("kernel", "overhead", "sharded"):
        assert op in exercised[use], f"workloads.toml has no entry with use = {use!r}"
    assert op in exercised["a large workload"], "no large workload of it moves 256 MB"


def test_only_the_entry_and_the_workers_touch_the_processs_variables():
    in_a_worker = "kbench.worker", "kbench.harness", "kbench.peers.worker"
    start_a_worker = {"kbench.cluster.agent", "kbench.cluster.leases"}
    touching = {
        name
        for name, path in SOURCES.items()
        if name.startswith("kbench") and not name.startswith(in_a_worker)
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.Attribute) and ast.unparse(node) in ("os.environ", "os.getenv")
    }
    assert touching == {"kbench.commands.environ", *start_a_worker}
