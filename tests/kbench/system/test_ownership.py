import pytest

from kbench.system.ownership import Ownership, suite_place


def write(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("" if name.endswith("tests/__init__.py") else "x = 1")


@pytest.mark.parametrize(
    ("file", "place"),
    [
        ("tests/perf/test_a.py", "tests"),
        ("src/toy/tests/test_a.py", "src/toy/tests"),
        ("src/toy/test_a.py", "src/toy/test_a.py"),
        ("src/toy/speed/test_a.py", "src/toy/speed"),
        ("src/toy_benchmarks/test_a.py", "src/toy_benchmarks/test_a.py"),
        ("test_a.py", "test_a.py"),
    ],
)
def test_the_suite_reaches_to_its_outermost_folder(tmp_path, file, place):
    home = tmp_path / "tests"  # What lies above the configuration does not count.
    write(home, file, "src/toy/core.py", "src/toy_benchmarks/core.py", "tests/data.py")
    assert suite_place(home / file, home, "toy-benchmarks", [home / file]) == home / place


def test_whose_each_file_is(tmp_path):
    home = tmp_path / "toy"
    build = home / "env/build"
    write(build, "toy/__init__.py", "acme/part/a.py", "single.py", "tests/data.py")
    projects = ["toy/__init__.py", "toy/new.py", "toy/table.csv", "src/acme/part/a.py", "single.py"]
    suites = ["tests/__init__.py", "tests/data.py", "toy/tests/data.py", "toy/conftest.py"]
    suites += ["helpers.py", "examples/toy/helpers.py", "other/acme/rest/b.py"]
    suites += ["tools/__init__.py", "tools/single.py"]
    write(home, *projects, *suites)
    places = home / "tests", home / "toy/tests"
    owner = Ownership("toy", places, (home / "env",), frozenset([build]))
    every = [*projects, *suites, "env/build/single.py"]
    assert [name for name in every if owner.is_the_projects(home / name)] == projects
    assert [name for name in every if owner.is_the_suites(home / name)] == suites
