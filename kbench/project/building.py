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
from asv.environment import get_environments
from asv.repo import get_repo

from ..errors import KbenchError
from ..measure.deduplication import content_digest, digest
from ..model.arms import Arm
from ..system import dependencies, safeguards
from ..system.prefixes import CHECKOUT, Prefix, dependency_files, files_in, recorded_files
from ..system.processes import KBENCH
from ..system.settings import variables
from . import recipes, requirements
from .adapted import Adapted
from .build_steps import build_cause
from .environment import worker_variables

# Of the stored builds. Those of another layout are made again.
LAYOUT = 3
KEPT_COMMITS, KEPT_RECIPES = 64, 4
# What asv, conda and kbench keep in an environment for themselves.
NOT_INSTALLED = (
    *(CHECKOUT, "asv-env-info.json", "asv-install-status.json", "conda-meta"),
    *("builds", "commits", "failed-builds", "pins.txt", dependencies.FOLDER),
    *(recipes.ASVS_WHEELS, recipes.COMMANDS_FILE, recipes.OTHER_WHEELS),
)
DESCRIBE = """
import json, os, sys, sysconfig
print(json.dumps([sys.executable, sysconfig.get_path("platlib"), dict(os.environ)]))
"""


def environment(conf: Any, spec: str | None) -> Any:
    """The first that asv would use."""
    found = next(get_environments(conf, [spec] if spec else None, verbose=False), None)
    if found is None:
        raise KbenchError(f"asv has no environment {spec or 'that this machine can make'}")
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


class Builder:
    """Keeps the builds of one environment.

    Each distinct build is in `builds/DIGEST`, and a link in `builds/commits` leads from each recipe
    and commit to its build. `commits/HASH` is the environment in which that commit runs.
    """

    def __init__(self, conf: Any, env: Any) -> None:
        self._conf, self.env = conf, env
        version = re.search(r"(\d+)\.(\d+)", env.python) if env.can_install_project() else None
        if version and tuple(map(int, version.groups())) < (3, 11):
            raise KbenchError(
                "kbench measures on Python 3.11 or newer, and asv.conf.json asks for "
                f'{env.python}; change "pythons"'
            )
        env.create()
        described = env.run(["-c", DESCRIBE], env=os.environ | env.env_vars, dots=False)
        self._python, self._packages, values = json.loads(described.splitlines()[-1])
        of_a_build = "ASV_BUILD_", "ASV_COMMIT"
        inherited = {k: x for k, x in values.items() if not k.startswith(of_a_build)}
        self._variables = worker_variables(env, inherited)
        self._variables["PYTHONPATH"] = os.environ.get("ASV_PYTHONPATH", "")
        # The running kbench and the working tree's suite take the place of the commit's.
        self._replaced = {"asv", KBENCH.name, Path(conf.benchmark_dir).resolve().name}
        self._root = Path(env._path)
        self._folder = self._root / "builds"
        self._install_for_adapters()
        self.recipe = recipes.Recipe.of(env)
        self._links = self._folder / "commits" / digest([LAYOUT, *self.recipe.parts])
        if env.can_install_project():
            env._cache._path = str(self.recipe.wheels_in(self._root))

    def _install_for_adapters(self) -> None:
        """Not through the matrix, since that names the environment and so every series."""
        wanted, places = Adapted.of(self._conf).packages, [self._packages]
        missing = [x for x in wanted if not any(metadata.distributions(name=x, path=places))]
        if missing and self.env.can_install_project():
            try:
                self.env.run(["-m", "pip", "install", *missing], dots=False)
            except util.ProcessError as error:
                cause = build_cause(f"{error.stdout}\n{error.stderr}")
                raise KbenchError(f"could not install {' '.join(missing)}: {cause}") from None

    def _prefix(self, place: str, project: str) -> Prefix:
        packages = PurePath(os.path.relpath(self._packages, self._root))
        return Prefix(self._root / "commits" / place, self._root, packages, project)

    def _arm(self, title: str, **fields: Any) -> Arm:
        return Arm(title, self._python, self._variables, declared=(*self.env.env_vars,), **fields)

    def arm(self, commit: str, title: str = "") -> Arm | None:
        """None if the commit does not build."""
        if not self.env.can_install_project():
            return self._arm(title, commit=commit)
        link, place = self._links / commit, self.recipe.place_of(commit)
        prefix = self._prefix(place, self._conf.project)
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
        named = {"ASV_BUILD_DIR": str(checkout / self._conf.repo_subdir)}
        if wheels := self.env._cache.get_cache_dir(commit):
            named["ASV_BUILD_CACHE_DIR"] = wheels
        return self._arm(title, commit=commit, build=build, prefix=prefix, build_variables=named)

    def _dependencies(self, packages: PurePath) -> dependencies.Dependencies:
        installed = requirements.installed_project(self._conf.project, self._packages)
        project = installed.name if installed else self._conf.project
        return dependencies.Dependencies(self._root, packages, project)

    def _restore_dependencies(self, packages: PurePath) -> None:
        shared = self._dependencies(packages)
        shared.keep_new_ones()
        if shared.restore():
            self.env._set_installed_commit_hash(None)

    def _build(self, commit: str, link: Path, prefix: Prefix) -> bool:
        self._restore_dependencies(prefix.packages)  # The last install may have been killed.
        # asv notes which commit is installed, but not how it was built.
        self.env._set_installed_commit_hash(None)
        with contextlib.suppress(util.ProcessError), recipes.under_its_settings(self.env):
            self.env.install_project(self._conf, get_repo(self._conf), commit)
        is_built = self.env.installed_commit_hash == commit
        if self.recipe.variables:
            self.env._set_installed_commit_hash(None)
        own = self._dependencies(prefix.packages).changed()
        if is_built and (moved := requirements.moved_pins(own, self.env.requirements)):
            cause, is_built = f"its install command has replaced the matrix's {moved}", False
            getattr(self.env, "unbuilt", {})[commit] = cause
            log.error(f"{commit[:8]} does not build: {cause}")
        if is_built:
            self._links.mkdir(parents=True, exist_ok=True)
            link.unlink(missing_ok=True)
            self._keep_checkout(commit, prefix.path / CHECKOUT)
            link.symlink_to(self._keep_build(prefix.packages, [*filter(None, own.values())]))
        self._restore_dependencies(prefix.packages)
        return is_built

    def without_project(self) -> Arm:
        """Nothing is built, and the project may not be imported."""
        installed = requirements.installed_project(self._conf.project, self._packages)
        files = (installed.files if installed else None) or ()
        names = {self._conf.project.replace("-", "_"), *(x.parts[0].split(".")[0] for x in files)}
        withheld = tuple(sorted(filter(str.isidentifier, names - self._replaced)))
        prefix = self._prefix("0" * 16, installed.name if installed else self._conf.project)
        return self._arm("", withheld=withheld, prefix=prefix)

    def _keep_checkout(self, commit: str, target: Path) -> None:
        """With whatever the build left in it. git replaces files, so hard links are enough."""
        if not (source := self._root / CHECKOUT).exists():
            self.env.checkout_project(get_repo(self._conf), commit)
        shutil.rmtree(target, ignore_errors=True)
        shutil.copytree(source, target, symlinks=True, copy_function=os.link)

    def _keep_build(self, packages: PurePath, replaced: Sequence[metadata.Distribution]) -> Path:
        """Copies every file that no shared dependency owns, whichever command installed it."""
        project = self._conf.project
        installed = requirements.installed_project(project, self._packages)
        origin = json.loads((installed and installed.read_text("direct_url.json")) or "{}")
        if not (installed and installed.files) or origin.get("dir_info", {}).get("editable"):
            raise KbenchError(
                f"asv's install command left no copy of {project} in {self._packages}; "
                "commits are measured together, so it must install a wheel"
            )
        shared = dependency_files(self._root, packages, (x.name for x in (installed, *replaced)))
        linked = set().union(*(recorded_files(self._root, each) for each in replaced))
        passed_over = {*NOT_INSTALLED, *(str(packages / name) for name in self._replaced)}
        own = set(files_in(self._root, passed_over | shared))
        with tempfile.TemporaryDirectory(dir=self._folder) as scratch:
            partial = Path(scratch, "build")
            for name in own:
                if "__pycache__" in name and not _is_compiled_from(name, own):
                    continue
                (partial / name).parent.mkdir(parents=True, exist_ok=True)
                # pip replaces a dependency's files. An install command may rewrite the project's.
                copy = os.link if name in linked else shutil.copy2
                copy(self._root / name, partial / name, follow_symlinks=False)
            target = self._folder / content_digest(partial)
            return target if target.exists() else partial.rename(target)

    def prune(self) -> None:
        """Keeps as many of the latest used builds as asv keeps wheels."""
        builds = [path for path in self._folder.glob("*") if path.name != "commits"]
        _keep_latest(builds, max(2, getattr(self._conf, "build_cache_size", 0)))
        _keep_latest([*self._root.glob("commits/*")], KEPT_COMMITS)
        _keep_latest([*self._root.glob(f"{recipes.OTHER_WHEELS}/*")], KEPT_RECIPES)


def _is_compiled_from(cached: str, sources: Collection[str]) -> bool:
    path = PurePath(cached)
    return str(path.parents[1] / f"{path.name.partition('.')[0]}.py") in sources


def _keep_latest(folders: list[Path], count: int) -> None:
    for path in sorted(folders, key=lambda path: -path.stat().st_mtime)[count:]:
        shutil.rmtree(path)
