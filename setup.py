"""Builds the native CPU kernels, and places what setup.cfg cannot."""

import configparser
import hashlib
import os
import re
import shlex
import subprocess
import sys
import tempfile
import zlib
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path

from setuptools import Distribution, Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py

COMPILER = shlex.split(os.environ.get("CXX") or "c++")
USER_FLAGS = shlex.split(os.environ.get("CXXFLAGS", ""))
FLAGS = ["-std=c++17", "-O2", "-fPIC", "-fvisibility=hidden", "-ffp-contract=fast", "-Wno-psabi"]
SOURCES = sorted(str(path) for path in Path("kernellib").rglob("*.cc"))


def release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:3]))


def oldest_jax() -> tuple[int, ...]:
    (settings := configparser.ConfigParser()).read("setup.cfg")
    return release(settings["options"]["install_requires"].partition("jax>=")[2])


def obstacle() -> str | None:
    """Why this machine cannot build the kernels. A fault in our own C++ is an error instead."""
    try:
        jaxlib = metadata.version("jaxlib")
    except metadata.PackageNotFoundError:
        return "jaxlib, which holds XLA's headers, is not installed"
    if release(jaxlib) < oldest_jax():
        return f"jaxlib {jaxlib} is too old"
    probe = [*COMPILER, "-std=c++17", "-fsyntax-only", "-x", "c++", "-"]
    try:
        subprocess.run(probe, input=b"#include <cstddef>\nstd::byte b;", check=True)
    except (OSError, subprocess.CalledProcessError):
        return f"{shlex.join(COMPILER)} is not a working C++17 compiler"
    return None


def dependencies(command: list[str], source: Path) -> list[Path]:
    """Every file that the compiler reads for `source`, from its rule for make."""
    rule = os.fsdecode(subprocess.check_output([*command, "-M", "-MT", "object", source]))
    words = re.findall(r"(?:\\[ #]|\S)+", rule.replace("\\\n", " "))[1:]
    return [Path(re.sub(r"\\([ #])", r"\1", word).replace("$$", "$")) for word in words]


def compile_cached(source: Path, cache: Path) -> str:
    """Objects are keyed by content: a checkout changes every timestamp, and asv makes many."""
    jaxlib = metadata.distribution("jaxlib")
    compiler = [*COMPILER, *FLAGS, f'-DKL_JAXLIB_VERSION="{jaxlib.version}"', *USER_FLAGS]
    command = [*compiler, "-I.", "-isystem", str(jaxlib.locate_file("jaxlib/include"))]
    key = hashlib.sha256(repr((compiler, str(source))).encode())
    # The macros say which compiler this is, and what -march=native means here.
    for question in (["--version"], ["-dM", "-E", "-x", "c++", os.devnull]):
        key.update(b"".join(sorted(subprocess.check_output([*compiler, *question]).splitlines())))
    for path in dependencies(command, source):
        key.update(hashlib.sha256(path.read_bytes()).digest())

    def name_for(built: Path) -> Path:
        """It ends with a checksum, so that a damaged object is not taken."""
        return cache / f"{key.hexdigest()[:32]}-{zlib.crc32(built.read_bytes()):08x}.o"

    for cached in cache.glob(f"{key.hexdigest()[:32]}-*.o"):
        if cached == name_for(cached):
            return str(cached)
    with tempfile.TemporaryDirectory(dir=cache) as scratch:
        partial = Path(scratch, "partial.o")
        subprocess.run([*command, "-c", source, "-o", partial], check=True)
        return str(partial.replace(name_for(partial)))


class BuildKernels(build_ext):
    extensions: list[Extension]

    def run(self) -> None:
        if reason := obstacle():
            print(f"kernellib: building without the native kernels: {reason}", file=sys.stderr)
            self.extensions = []
        super().run()

    def build_extension(self, ext: Extension) -> None:
        cache = Path(os.environ.get("KERNELLIB_BUILD_CACHE") or self.build_temp)
        cache.mkdir(parents=True, exist_ok=True)
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            objects = list(pool.map(lambda source: compile_cached(Path(source), cache), SOURCES))
        library = Path(self.get_ext_fullpath(ext.name))
        library.parent.mkdir(parents=True, exist_ok=True)
        link = [*COMPILER, "-shared", "-pthread", *USER_FLAGS, *objects, "-o", str(library)]
        subprocess.run(link, check=True)


class LeaveBenchmarksOpen(build_py):
    """Installs benchmarks/ as a namespace portion, so that it hides no folder of that name."""

    def find_package_modules(self, package: str, folder: str) -> list[tuple[str, str, str]]:
        modules = super().find_package_modules(package, folder)
        return [module for module in modules if module[:2] != ("benchmarks", "__init__")]


class WithData(Distribution):
    def has_data(self) -> bool:
        """An editable install asks by this name whether there are `data_files`."""
        return True


# The library is loaded with ctypes and uses no Python API, so one build serves every Python.
native = Extension("kernellib.backends._native", SOURCES, py_limited_api=True)
setup(
    ext_modules=[native] if SOURCES else [],
    distclass=WithData,
    cmdclass={"build_ext": BuildKernels, "build_py": LeaveBenchmarksOpen},
    # From a wheel's folder of data, this leads into site-packages.
    data_files=[("../purelib/asv/plugins", ["kbench/asv_hooks/autoload/kbench_loader.py"])],
)
