"""asv is changed in the places that the table lists, and in no other."""

import ast
import subprocess
import sys

from tests.kbench.scratch import ROOT

# Prints each attribute of asv's modules and classes that the plugin changes, and then the table.
PROGRAM = """
import importlib, inspect, pkgutil, sys
import asv, asv_runner

def attributes():
    names = [name for name in sys.modules if name.partition(".")[0] in ("asv", "asv_runner")]
    modules = [sys.modules[name] for name in names]
    classes = {x for m in modules for x in vars(m).values() if inspect.isclass(x)}
    owners = [*modules, *(x for x in classes if x.__module__ in names)]
    return {(owner, name): value for owner in owners for name, value in vars(owner).items()}

before = attributes()
import kbench
CORE = "asv_hooks", "commands", "history", "project", "report", "plugin"
for module in pkgutil.walk_packages(kbench.__path__, "kbench."):
    if module.name.split(".")[1] in CORE:
        importlib.import_module(module.name)
kbench.plugin.setup()
after = attributes()
changed = {key for key, value in before.items() if after.get(key) is not value}
old = {owner for owner, _ in before if inspect.isclass(owner)}
changed |= {key for key in after.keys() - before.keys() if key[0] in old}
listed = {(owner, name) for owner, name, _ in kbench.asv_hooks.patches.PATCHES}
print(len(listed), sorted((owner.__name__, name) for owner, name in changed ^ listed))
"""


def test_loading_the_plugin_changes_what_the_table_lists():
    printed = subprocess.check_output([sys.executable, "-c", PROGRAM], cwd=ROOT, text=True)
    count, differences = printed.strip().split(" ", 1)
    assert (int(count) > 10, differences) == (True, "[]")


def changes_to_asv(tree):
    """Assignments to, and `setattr` of, anything that was imported from asv."""
    imported = {
        (alias.asname or alias.name).partition(".")[0]
        for node in ast.walk(tree)
        if isinstance(node, ast.Import | ast.ImportFrom)
        for alias in node.names
        if (getattr(node, "module", None) or alias.name).partition(".")[0] in ("asv", "asv_runner")
    }
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store | ast.Del):
            if ast.unparse(node).partition(".")[0] in imported:
                yield ast.unparse(node)
        elif imported and isinstance(node, ast.Name) and node.id in ("setattr", "patch"):
            yield node.id


def test_no_command_patches_asv_while_it_runs():
    found = {
        (path.name, change)
        for path in (ROOT / "kbench").rglob("*.py")
        if path.parent.name != "harness"  # It sets attributes of a user's classes, in workers.
        for change in changes_to_asv(ast.parse(path.read_bytes()))
    }
    assert found == {("patches.py", "setattr"), ("kbench_loader.py", "PluginManager.import_plugin")}
