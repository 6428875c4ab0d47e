"""Real asv where environments and file systems are unlike Debian's. Both are made up."""

import pytest

from tests.kbench.scratch import cases
from tests.kbench.toy import SIZE, WORK, Toy

pytestmark = pytest.mark.slow

# What Fedora's Python does in an environment that virtualenv has made.
AS_ON_FEDORA = (
    "import os, sys; sys.platlibdir = 'lib64'; "
    "folder = os.path.join(sys.prefix, 'lib64', 'python%d.%d' % sys.version_info[:2], "
    "'site-packages'); folder in sys.path or not os.path.isdir(folder) or sys.path.append(folder)"
)
NO_HARD_LINKS = """
import errno, sys
def refuse(event, _):
    if event == "os.link":
        raise OSError(errno.EXDEV, "Invalid cross-device link")
sys.addaudithook(refuse)
"""


@pytest.mark.parametrize("place", ["purelib", "platlib"])
def test_a_project_and_its_dependencies_may_lie_in_lib_or_lib64(tmp_path, place):
    (shared := tmp_path / "shared").mkdir()
    toy = Toy(tmp_path / "toy", shared)
    install = toy.path / "install.py"
    install.write_text(install.read_text().replace("platlib", place))
    toy.step()
    toy.run("kbench", "list")  # It makes the environment.
    (pure,) = shared.glob("env/*/lib/*/site-packages")
    native = pure.parents[2] / "lib64" / pure.relative_to(pure.parents[1])
    (pure / "fedora.pth").write_text(AS_ON_FEDORA)
    for folder, name in ((pure, "plain"), (native, "compiled")):
        (about := folder / f"{name}-1.dist-info").mkdir(parents=True)
        (about / "METADATA").write_text(f"Name: {name}\nVersion: 1\n")
        files = f"{name}.py", f"{about.name}/METADATA", f"{about.name}/RECORD"
        (about / "RECORD").write_text("".join(f"{file},,\n" for file in files))
        (folder / f"{name}.py").touch()
    toy.append("benchmarks/suite.py", "import compiled, plain\n")
    slow = toy.step(b=2, size=9)
    toy.run("asv", "run", "ALL")
    assert toy.marks("HEAD~1", "HEAD") == {f"{WORK}('b')": "+", SIZE: "+"}
    assert cases(toy.results(slow)[0], SIZE) == {(): 9}


def test_a_file_system_may_refuse_hard_links(tmp_path):
    (shared := tmp_path / "shared").mkdir()
    (tmp_path / "sitecustomize.py").write_text(NO_HARD_LINKS)
    toy = Toy(tmp_path / "a toy", shared)
    toy.step(), toy.step(b=2)
    toy.run("asv", "run", "ALL", PYTHONPATH=tmp_path)
    assert toy.marks("HEAD~1", "HEAD") == {f"{WORK}('b')": "+"}
    built = [*shared.glob("env/*/commits/*/lib/*/site-packages/toy/__init__.py")]
    assert [path.stat().st_nlink for path in built] == [1, 1]
