"""The project comes from the commit, and the suite from the working tree.

A case reads the project's COST times the suite's SIZE. The working tree's are 9 and 10.
"""

import pytest

pytestmark = pytest.mark.slow

PYTEST = """
import pytest
{imports}
now = [0.0]
def spend(): now[0] += COST * SIZE
@pytest.mark.benchmark(timer=lambda: now[0])
def test_it(benchmark): benchmark.pedantic(spend)
"""
GOOGLE = """
import google_benchmark as g
{imports}
@g.register
@g.option.use_manual_time()
@g.option.iterations(1)
def it(state):
    while state: state.set_iteration_time(COST * SIZE)
"""
ORDINARY = """
import runpy, subprocess, sys, importlib.util
def track_imported():
    import toy
    return toy.COST
def track_in_a_child():
    return int(subprocess.check_output([sys.executable, "-c", "import toy; print(toy.COST)"]))
def track_by_its_path():
    spec = importlib.util.spec_from_file_location("copy_of_toy", {source!r})
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.COST
"""
FROM_THE_TREE = "part of the project, but came from the working tree, not the commit's build"


def write(project, files):
    for name, text in files.items():
        project.write(name, text)


def test_a_namespace_package_and_tests_in_the_wheel(project):
    imports = "from acme.toy import COST; from tests.data import SIZE"
    project.write("tests/perf/test_a.py", PYTEST.format(imports=imports), "pytest_benchmark")
    project.write("perf/a.py", GOOGLE.format(imports=f"import src.acme.toy; {imports}"))
    project.keys["kbench"]["google_benchmark"] = ["perf/a.py"]
    write(project, {"pytest.ini": "[pytest]\npythonpath = src", "conftest.py": "import acme.util"})
    shipped = {"acme/toy/__init__.py": "COST = 2", "acme/util/__init__.py": ""}
    write(project, {f"src/{name}": "COST = 9" for name in shipped})
    write(project, {"tests/__init__.py": "", "tests/data.py": "SIZE = 10"})
    arm = project.commit("a", shipped | {"tests/__init__.py": "", "tests/data.py": "SIZE = 1"})
    assert project.together(arm) == {"it": [20], "test_it": [20]}


@pytest.mark.parametrize("mode", ["prepend", "importlib"])
def test_tests_inside_the_package(project, mode):
    inside = PYTEST.format(imports="from ..core import COST; from .data import SIZE")
    beside = PYTEST.format(imports="from .core import COST; SIZE = 10").replace("_it", "_beside")
    project.write("toy/tests/test_a.py", inside, "pytest_benchmark")
    project.write("toy/test_b.py", beside, "pytest_benchmark")
    project.keys["kbench"]["pytest_args"] = [f"--import-mode={mode}"]
    both = {"toy/__init__.py": "", "toy/tests/__init__.py": ""}
    write(project, both | {"toy/core.py": "COST = 9", "toy/tests/data.py": "SIZE = 10"})
    shipped = {"toy/core.py": "COST = 2", "toy/tests/data.py": "SIZE = 1", "toy/test_b.py": "1 / 0"}
    arm = project.commit("a", both | shipped)
    assert project.together(arm) == {"test_it": [20], "test_beside": [20]}


def test_a_package_that_an_older_commit_lacks_is_not_taken_from_the_tree(project):
    imports = "from extra import COST; SIZE = 10"
    project.write("perf/a.py", GOOGLE.format(imports=imports), "google_benchmark")
    project.write("extra.py", "COST = 9")
    old, new = project.commit("a", {"toy.py": ""}), project.commit("b", {"extra.py": "COST = 2"})
    assert project.together(old, new) == {
        "it": ["ModuleNotFoundError: No module named 'extra'", 20]
    }


def test_a_child_in_the_working_tree_runs_the_commit(project):
    imports = "import subprocess, sys; SIZE = 10\n"
    imports += "COST = subprocess.run([sys.executable, '-m', 'toy']).returncode"
    project.write("perf/a.py", GOOGLE.format(imports=imports), "google_benchmark")
    project.write("toy.py", "exit(9)")
    assert project.together(project.commit("a", {"toy.py": "exit(2)"})) == {"it": [20]}


def test_a_child_of_multiprocessing_runs_the_commit(project):
    imports = "import multiprocessing, helpers; SIZE = 10\n"
    imports += "COST = multiprocessing.get_context('spawn').Pool(1).apply(helpers.cost)"
    project.write("tests/test_a.py", PYTEST.format(imports=imports), "pytest_benchmark")
    write(project, {"toy.py": "COST = 9", "helpers.py": "import toy\ndef cost(): return toy.COST"})
    assert project.together(project.commit("a", {"toy.py": "COST = 2"})) == {"test_it": [20]}


def test_a_module_of_the_suite_from_the_build_is_refused(project):
    imports = "import sys, toy, importlib.util as util; COST = SIZE = 1\n"
    imports += "spec = util.spec_from_file_location('data', toy.__path__[0] + '/tests/data.py')\n"
    imports += "sys.modules['data'] = util.module_from_spec(spec)"
    project.write("toy/tests/a.py", GOOGLE.format(imports=imports), "google_benchmark")
    write(project, both := {"toy/__init__.py": "", "toy/tests/data.py": ""})
    ((cause,),) = project.together(project.commit("a", both)).values()
    assert cause.startswith("ImportError: data is part of the suite, but came from the commit's")


@pytest.mark.parametrize("launch_method", ["spawn", "forkserver"])
def test_a_pythonpath_that_holds_the_working_tree(project, monkeypatch, launch_method):
    source = project.home / "src/toy/__init__.py"
    suite = ORDINARY.format(source=str(source))
    write(project, {source.as_posix(): "COST = 9", "bench/__init__.py": "", "bench/a.py": suite})
    project.keys["benchmark_dir"], project.keys["launch_method"] = "bench", launch_method
    monkeypatch.setenv("PYTHONPATH", str(project.home / "src"))
    assert project.together(project.commit("a", {"toy/__init__.py": "COST = 2"})) == {
        "track_imported": [2],
        "track_in_a_child": [2],
        "track_by_its_path": [f"ImportError: copy_of_toy is {FROM_THE_TREE}"],
    }
