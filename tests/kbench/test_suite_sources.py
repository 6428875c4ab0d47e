"""Which benchmarks may look at the checkout, so that commits with one build cannot share them."""

import pytest

from kbench.project import suite_sources
from tests.kbench.report.store import ROOT, discover

FILES = {
    "__init__.py": "",
    "direct.py": "os.environ['ASV_ENV_DIR']",
    "helper.py": "Path(sys.prefix, 'project')",
    "indirect.py": "from . import helper",
    "further.py": "from .indirect import path",
    "count.sh": "git show $ASV_COMMIT",
    "shell.py": "subprocess.run(HERE / 'count.sh')",
    "group/__init__.py": "os.environ['ASV_BUILD_DIR']",
    "group/member.py": "",
    "innocent.py": "import toy",
}


@pytest.fixture
def suite(tmp_path):
    for name, text in FILES.items():
        (tmp_path / "suite" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "suite" / name).write_text(text)
    return tmp_path / "suite"


def test_a_way_to_the_commit_is_followed_through_the_suites_files(suite):
    modules = ["direct", "indirect", "further", "shell", "group.member", "renamed"]
    reading = {f"{module}.Case.track_it" for module in modules}
    names = [*reading, "innocent.Case.track_it"]
    assert suite_sources.benchmarks_that_read_the_commit(suite, names) == reading


def test_a_module_that_may_read_its_environment_on_import_is_not_preloaded(suite):
    found = suite_sources.modules_that_read_the_environment(suite)
    assert sorted(found) == ["suite.direct", "suite.group", "suite.helper", "suite.shell"]


def test_our_own_suite_shares_its_builds():
    assert not suite_sources.benchmarks_that_read_the_commit(ROOT / "benchmarks", discover())
