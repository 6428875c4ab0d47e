"""Builds A and B with asv, and keeps a copy of each so that both can run at once.

Two commits share one environment: JAX is then the same files, in the same pages, for both.
"""

import contextlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

from asv import util
from asv.environment import get_environments
from asv.repo import get_repo

from .. import history
from ..errors import KbenchError
from .server import Side

DESCRIBE = """
import json, os, sys, sysconfig
print(json.dumps([sys.executable, sysconfig.get_path("platlib"), dict(os.environ)]))
"""
# With a fixed author and date, the same files give the same commit, whose build asv has cached.
SNAPSHOT_IDENTITY = {
    f"GIT_{role}_{key}": value
    for role in ("AUTHOR", "COMMITTER")
    for key, value in {"NAME": "kbench", "EMAIL": "kbench@localhost", "DATE": "@0 +0000"}.items()
}


class DoesNotBuild(Exception):
    pass


@contextlib.contextmanager
def variables(**values: str) -> Iterator[None]:
    before = dict(os.environ)
    os.environ.update(values)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


def working_tree(repo: Path) -> str:
    """A commit, on no branch, of all that git does not ignore. The user's index is not touched."""
    head = history.resolve(repo, "HEAD")
    index = repo / history.git(repo, "rev-parse", "--git-path", "index")
    with (
        tempfile.TemporaryDirectory() as folder,
        variables(GIT_INDEX_FILE=f"{folder}/index", **SNAPSHOT_IDENTITY),
    ):
        if index.exists():
            shutil.copy2(index, f"{folder}/index")
        history.git(repo, "add", "--all")
        tree = history.git(repo, "write-tree")
        if tree == history.git(repo, "rev-parse", "HEAD^{tree}"):
            return head
        message = "The working tree"
        return history.git(repo, "commit-tree", "--no-gpg-sign", "-p", head, "-m", message, tree)


def environment(conf: Any, spec: str | None) -> Any:
    """The first that asv would use."""
    found = next(get_environments(conf, [spec] if spec else None, verbose=False), None)
    if found is None:
        raise KbenchError(f"asv has no environment {spec or 'that this machine can make'}")
    if not found.can_install_project():
        raise KbenchError(f"asv cannot install a commit into {spec}; name a virtualenv")
    return found


def jax_environments(conf: Any, spec: str | None, releases: Sequence[str]) -> list[Any]:
    """One for each release, on the same Python, so that JAX is all that differs."""

    def each(spec: str | None) -> list[Any]:
        found = []
        for release in releases:
            if len(release.replace(",", " ").split()) != 1:
                raise KbenchError(f"--jax needs two releases, such as 0.10.2, and got {release!r}")
            with variables(KBENCH_JAX=release):
                try:
                    found.append(environment(conf, spec))
                except KbenchError as error:
                    raise KbenchError(str(error).replace("KBENCH_JAX has", "--jax has")) from None
        return found

    found = each(spec)
    pythons = sorted({env.python for env in found}, key=lambda x: list(map(int, x.split("."))))
    return found if len(pythons) == 1 else each(f"{conf.environment_type}:{pythons[-1]}")


def _copy_installed(project: str, packages: str, target: Path) -> None:
    installed = next(iter(metadata.distributions(name=project, path=[packages])), None)
    if installed is None:
        raise KbenchError(f"asv's install command left no {project} in {packages}")
    partial = target.with_suffix(".partial")
    shutil.rmtree(partial, ignore_errors=True)
    for file in installed.files or ():
        if ".." not in file.parts and Path(packages, file).is_file():
            (partial / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(Path(packages, file), partial / file)
    partial.rename(target)


def build(conf: Any, wanted: Sequence[tuple[str, Any, str]]) -> list[Side]:
    """A side for each title, environment and commit."""
    sides, commits = [], {commit for _, _, commit in wanted}
    for title, env, commit in wanted:
        env.create()
        described = env.run(["-c", DESCRIBE], env=os.environ | env.env_vars, dots=False)
        python, packages, values = json.loads(described.splitlines()[-1])
        copy = Path(values["ASV_ENV_DIR"], "compared", commit)
        if not copy.exists():
            try:
                env.install_project(conf, get_repo(conf), commit)
            except util.ProcessError:
                raise DoesNotBuild(f"{title} does not build") from None
            _copy_installed(conf.project, packages, copy)
        for other in copy.parent.iterdir():
            if other.name not in commits:
                shutil.rmtree(other)
        path = os.pathsep.join(filter(None, [str(copy), values.get("PYTHONPATH")]))
        # A longer environment moves the stack, so neither side keeps what only a build sets.
        values = {name: x for name, x in values.items() if not name.startswith("ASV_BUILD_")}
        sides.append(Side(title, python, values | {"PYTHONPATH": path, "ASV_COMMIT": commit}))
    return sides
