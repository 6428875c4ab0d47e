"""Builds commits with asv, and keeps a copy of each distinct build so that all can run at once."""

import contextlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Collection, Sequence
from importlib import metadata
from pathlib import Path, PurePath
from typing import Any

from asv import util
from asv.console import log
from asv.environment import Environment as AsvEnvironment
from asv.repo import get_repo

from ..errors import KbenchError
from ..model.arms import Arm
from ..model.results import NO_BUILD
from ..system import cuda_toolkit, dependencies, prefixes, safeguards
from ..system.digests import content_digest, digest
from ..system.prefixes import CHECKOUT, Prefix, dependency_files, files_in, recorded_files
from ..system.processes import KBENCH
from . import recipes, requirements
from .build_steps import build_cause
from .environment import platform_of, worker_variables
from .project import Project

# Of the stored builds. Those of another layout are made again.
LAYOUT = 4
KEPT_COMMITS, KEPT_RECIPES = 64, 4
# What asv, conda and kbench keep in an environment for themselves.
NOT_INSTALLED = (
    *(CHECKOUT, "asv-env-info.json", "asv-install-status.json", "conda-meta"),
    *("builds", "commits", "failed-builds", "pins.txt", dependencies.FOLDER),
    *(recipes.ASVS_WHEELS, recipes.COMMANDS_FILE, recipes.OTHER_WHEELS),
)
DESCRIBE = """
import json, os, sys, sysconfig
places = sysconfig.get_path("purelib"), sysconfig.get_path("platlib")
print(json.dumps([sys.executable, *places, dict(os.environ)]))
"""


class Builder:
    """Keeps the builds of one environment.

    Each distinct build is in `builds/DIGEST`, and a link in `builds/commits` leads from each recipe
    and commit to its build. `commits/HASH` is the environment in which that commit runs.
    """

    def __init__(self, project: Project, env: AsvEnvironment) -> None:
        self.project, self.env = project, env
        version = re.search(r"(\d+)\.(\d+)", env.python) if env.can_install_project() else None
        if version and tuple(map(int, version.groups())) < (3, 11):
            raise KbenchError(
                "kbench measures on Python 3.11 or newer, and asv.conf.json asks for "
                f'{env.python}; change "pythons"'
            )
        env.create()
        described = env.run(
            ["-c", DESCRIBE], env={**project.settings.variables, **env.env_vars}, dots=False
        )
        self._python, self._packages, native, values = json.loads(described.splitlines()[-1])
        if env.can_install_project():
            prefixes.join_library_folders(Path(self._packages), Path(native))
        of_a_build = "ASV_BUILD_", "ASV_COMMIT"
        inherited = {
            name: value for name, value in values.items() if not name.startswith(of_a_build)
        }
        self._variables = worker_variables(env, inherited)
        if platform_of(env) == "gpu" and not project.pool:  # A cluster's hosts have their own.
            self._variables |= cuda_toolkit.variables(inherited, [self._packages, native])
        self._variables["PYTHONPATH"] = project.settings.get("ASV_PYTHONPATH")
        # The running kbench and the working tree's suite take the place of the commit's.
        self._replaced = {"asv", KBENCH.name, project.suite_dir.resolve().name}
        self._root = Path(env._path)
        self._folder = self._root / "builds"
        self._install_for_adapters()
        self.recipe = recipes.Recipe.of(project, env)
        self._links = self._folder / "commits" / digest([LAYOUT, *self.recipe.parts])
        if env.can_install_project():
            env._cache._path = str(self.recipe.wheels_in(self._root))

    def _install_for_adapters(self) -> None:
        """Installs what the adapters need, outside the matrix, which names every series."""
        wanted, places = self.project.layout.adapted.packages, [self._packages]
        missing = [
            name for name in wanted if not any(metadata.distributions(name=name, path=places))
        ]
        if missing and self.env.can_install_project():
            try:
                self.env.run(["-m", "pip", "install", *missing], dots=False)
            except util.ProcessError as error:
                cause = build_cause(f"{error.stdout}\n{error.stderr}", self.project.settings)
                raise KbenchError(f"could not install {' '.join(missing)}: {cause}") from None

    def _prefix(self, place: str, project: str) -> Prefix:
        packages = PurePath(os.path.relpath(self._packages, self._root))
        return Prefix(self._root / "commits" / place, self._root, packages, project)

    def _arm(self, title: str, **fields: Any) -> Arm:
        return Arm(title, self._python, self._variables, declared=(*self.env.env_vars,), **fields)

    def arm(self, commit: str, title: str = "") -> Arm | None:
        """Returns the commit's arm, or None if it does not build."""
        if not self.env.can_install_project() or (self.project.builds_nothing and not commit):
            return self._arm(title, commit=commit)
        self.project.require_builds()
        link, place = self._links / commit, self.recipe.place_of(commit)
        prefix = self._prefix(place, self.project.name)
        checkout = prefix.path / CHECKOUT
        if link.exists() and content_digest(link.resolve()) != link.resolve().name:
            shutil.rmtree(link.resolve())  # It is damaged, which is not the commit's doing.
        if not (link.exists() and checkout.exists()):
            safeguards.require_disk_space(self._folder)
            if not self._build(commit, link, prefix):
                safeguards.require_disk_space(self._folder)  # Then the commit is not to blame.
                return None
        for used in (link, prefix.path):
            os.utime(used)
        build = link.resolve()
        project = requirements.installed_project(prefix.project, str(build / prefix.packages))
        prefix = self._prefix(place, project.name if project else prefix.project)
        named = {"ASV_BUILD_DIR": str(checkout / self.project.asv.repo_subdir)}
        if wheels := self.env._cache.get_cache_dir(commit):
            named["ASV_BUILD_CACHE_DIR"] = wheels
        return self._arm(title, commit=commit, build=build, prefix=prefix, build_variables=named)

    def failure(self, commit: str) -> str:
        """Returns why a commit did not build, as a result's cause says it."""
        cause = getattr(self.env, "unbuilt", {}).get(commit)
        return f"{NO_BUILD}: {cause}" if cause else NO_BUILD

    def _dependencies(self, packages: PurePath) -> dependencies.Dependencies:
        installed = requirements.installed_project(self.project.name, self._packages)
        project = installed.name if installed else self.project.name
        return dependencies.Dependencies(self._root, packages, project)

    def _restore_dependencies(self, packages: PurePath) -> None:
        shared = self._dependencies(packages)
        shared.keep_new_ones()
        if shared.restore():
            self.env._set_installed_commit_hash(None)

    def _build(self, commit: str, link: Path, prefix: Prefix) -> bool:
        """Installs a commit, keeps its build and restores the rest. Returns whether it built."""
        self._restore_dependencies(prefix.packages)  # The last install may have been killed.
        # asv notes which commit is installed, but not how it was built.
        self.env._set_installed_commit_hash(None)
        with contextlib.suppress(util.ProcessError):
            self.env.install_project(self.project.asv, get_repo(self.project.asv), commit)
        is_built = self.env.installed_commit_hash == commit
        if self.recipe.variables:
            self.env._set_installed_commit_hash(None)
        replaced = self._dependencies(prefix.packages).changed()
        moved = requirements.moved_pins(replaced, self.env.requirements)
        if is_built and moved:
            cause, is_built = f"its install command has replaced the matrix's {moved}", False
            getattr(self.env, "unbuilt", {})[commit] = cause
            log.error(f"{commit[:8]} does not build: {cause}")
        if is_built:
            self._links.mkdir(parents=True, exist_ok=True)
            link.unlink(missing_ok=True)
            self._keep_checkout(commit, prefix.path / CHECKOUT)
            link.symlink_to(self._keep_build(prefix.packages, [*filter(None, replaced.values())]))
        self._restore_dependencies(prefix.packages)
        return bool(is_built)

    def without_project(self) -> Arm:
        """Returns an arm for which nothing is built, and that may not import the project."""
        if self.project.builds_nothing or not self.env.can_install_project():
            return self._arm("")
        installed = requirements.installed_project(self.project.name, self._packages)
        files = (installed.files if installed else None) or ()
        names = {
            self.project.name.replace("-", "_"),
            *(file.parts[0].split(".")[0] for file in files),
        }
        withheld = tuple(sorted(filter(str.isidentifier, names - self._replaced)))
        prefix = self._prefix("0" * 16, installed.name if installed else self.project.name)
        return self._arm("", withheld=withheld, prefix=prefix)

    def _keep_checkout(self, commit: str, target: Path) -> None:
        """Keeps the checkout as the build left it. git replaces files, so hard links do."""
        source = self._root / CHECKOUT
        if not source.exists():
            self.env.checkout_project(get_repo(self.project.asv), commit)
        shutil.rmtree(target, ignore_errors=True)
        shutil.copytree(source, target, symlinks=True, copy_function=prefixes.link_or_copy)

    def _keep_build(self, packages: PurePath, replaced: Sequence[metadata.Distribution]) -> Path:
        """Copies every file that no shared dependency owns, whichever command installed it."""
        project = self.project.name
        installed = requirements.installed_project(project, self._packages)
        origin = json.loads((installed and installed.read_text("direct_url.json")) or "{}")
        if not (installed and installed.files) or origin.get("dir_info", {}).get("editable"):
            raise KbenchError(
                f"asv's install command left no copy of {project} in {self._packages}; "
                "commits are measured together, so it must install a wheel"
            )
        of_the_build = [package.name for package in (installed, *replaced)]
        shared = dependency_files(self._root, packages, of_the_build)
        linked = set().union(*(recorded_files(self._root, package) for package in replaced))
        passed_over = {*NOT_INSTALLED, *(str(packages / name) for name in self._replaced)}
        if (self._root / "lib64").is_symlink():  # Through it, each module would have two paths.
            passed_over.add("lib64")
        build_files = set(files_in(self._root, passed_over | shared))
        with tempfile.TemporaryDirectory(dir=self._folder) as scratch:
            partial = Path(scratch, "build")
            for name in build_files:
                if "__pycache__" in name and not _is_compiled_from(name, build_files):
                    continue
                (partial / name).parent.mkdir(parents=True, exist_ok=True)
                # pip replaces a dependency's files. An install command may rewrite the project's.
                if name in linked:
                    prefixes.link_or_copy(self._root / name, partial / name)
                else:
                    shutil.copy2(self._root / name, partial / name, follow_symlinks=False)
            target = self._folder / content_digest(partial)
            return target if target.exists() else partial.rename(target)

    def prune(self) -> None:
        """Keeps as many of the latest used builds as asv keeps wheels."""
        builds = [path for path in self._folder.glob("*") if path.name != "commits"]
        safeguards.keep_latest(builds, max(2, getattr(self.project.asv, "build_cache_size", 0)))
        safeguards.keep_latest([*self._root.glob("commits/*")], KEPT_COMMITS)
        safeguards.keep_latest([*self._root.glob(f"{recipes.OTHER_WHEELS}/*")], KEPT_RECIPES)


def _is_compiled_from(cached: str, sources: Collection[str]) -> bool:
    path = PurePath(cached)
    return str(path.parents[1] / f"{path.name.partition('.')[0]}.py") in sources
