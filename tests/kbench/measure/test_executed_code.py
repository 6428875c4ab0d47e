"""Which edits of a module, or of a build's other files, change their digests."""

import pytest

from kbench.measure import executed_code
from kbench.measure.installed_files import InstalledFiles
from kbench.worker.protocol import EVERY_NAME, ModuleUse

NONE, WHOLE, EXECUTED, REACHED = range(4)  # The narrowest digest that an edit changes.
USE = ModuleUse(entered=frozenset({"ran", "Op.ran"}), read=frozenset({"READ"}))


def narrowest_changed(template, use=USE, calling_lines=()):
    digests = [
        (
            executed_code.whole(source, use.read),
            executed_code.executed(source, use),
            executed_code.reached(source, use, frozenset(calling_lines)),
        )
        for source in (template.replace("@@", edit).encode() for edit in "12")
    ]
    changed = [a != b for a, b in zip(*digests, strict=True)]
    assert changed == sorted(changed, reverse=True), "a wider digest has missed it"
    return sum(changed)


RAN = "\ndef ran(): pass\nclass Op:\n    def ran(self): pass\n"


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("# @@", NONE),
        ("'''@@'''", NONE),
        ("SIZE = @@", NONE),
        ("SIZE, ROWS = -@@ * 4, [1, 'a']", NONE),
        ("def idle():\n    return @@", WHOLE),
        ("SIZE = @@\ndef idle():\n    return SIZE", WHOLE),
        ("class Other:\n    def idle(self):\n        return @@", WHOLE),
        ("TABLE = [0] * @@", EXECUTED),
        ("SIZE = 9 ** @@", EXECUTED),
        ("SIZE = pause(@@)", EXECUTED),
        ("import module@@", EXECUTED),
        ("@cache(@@)\ndef idle(): pass", EXECUTED),
        ("def idle(size=pause(@@)): pass", EXECUTED),
        ("class Other:\n    size = @@", EXECUTED),
        ("SIZE@@ = 1\nprint(dir())", EXECUTED),
        ("READ = @@", REACHED),
        ("SIZE = @@\nREAD = SIZE + 1", REACHED),
        ("SIZE = @@\ndef ran():\n    return SIZE", REACHED),
        ("class Op:\n    size = @@", REACHED),
        ("def sum(x): return @@\ndef ran():\n    return sum([])", REACHED),
        ("SIZE = @@\nprint(globals())", REACHED),
        ("__all__ = ['name@@']", REACHED),
        ("from module@@ import *", REACHED),
        ("os.environ['SIZE'] = '@@'", REACHED),
        ("config.size = @@", REACHED),
        ("_ = config.size = @@", REACHED),
        ("pause(@@)", REACHED),
        ("import ctypes\n_ = library.set_threads(@@)", REACHED),
        ("def deep(): return @@\ndef hook(): return deep()\natexit.register(hook)", REACHED),
        ("SIZE = @@ in a newer Python", REACHED),
    ],
)
def test_an_edit_counts_as_far_as_it_can_reach(source, expected):
    assert narrowest_changed(source + RAN) == expected


def test_a_new_method_counts_though_it_was_never_entered():
    assert narrowest_changed("class Op:\n    def override@@(self): pass" + RAN) == REACHED


def test_a_binding_counts_if_making_it_called_the_build():
    assert narrowest_changed("_ = choose(\n@@)" + RAN, calling_lines=[2]) == REACHED


def test_every_binding_counts_once_the_modules_names_have_been_taken():
    use = ModuleUse(frozenset(), frozenset({EVERY_NAME}))
    assert narrowest_changed("SIZE = @@", use) == REACHED


def test_every_function_counts_if_one_ran_under_another_name():
    use = ModuleUse(frozenset({"renamed"}), frozenset())
    assert narrowest_changed("def idle():\n    return @@", use) == REACHED


@pytest.mark.parametrize(
    ("contents", "loaded", "counts"),
    [("", {"a.so"}, False), ("", {"b.so"}, True), ("dlopen", {"a.so"}, True), ("", None, True)],
)
def test_a_library_counts_if_it_is_loaded_or_could_be(tmp_path, contents, loaded, counts):
    digests = set()
    for edit in "12":
        (build := tmp_path / edit).mkdir()
        (build / "a.so").write_text(contents)
        (build / "b.so").write_text(edit)
        digests.add(InstalledFiles(build, build).but_python(loaded and frozenset(loaded)))
    assert len(digests) == 1 + counts
