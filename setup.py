"""Builds the native CPU kernels, and places what setup.cfg cannot."""

import configparser
import functools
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
# Otherwise an edit of one function moves the others' loops across cache lines, and so their speed.
FLAGS += ["-falign-functions=64"]
RUNTIME = "kernellib.backends.native._kernellib_runtime"


def sources_by_library() -> dict[str, list[str]]:
    """Each op's folder makes a library, so that a benchmark can tell which op has changed.

    All other sources make the runtime, whose threads and instruction set the ops share.
    """
    libraries: dict[str, list[str]] = {}
    for source in sorted(Path("kernellib").rglob("*.cc")):
        op = next((folder for folder in source.parents if (folder / "api.py").exists()), None)
        name = ".".join([*op.parts, "_native"]) if op else RUNTIME
        libraries.setdefault(name, []).append(str(source))
    return libraries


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


@functools.cache
def identity(*compiler: str) -> bytes:
    """The macros say which compiler this is, and what -march=native means here."""
    questions = ["--version"], ["-dM", "-E", "-x", "c++", os.devnull]
    answers = (subprocess.check_output([*compiler, *question]) for question in questions)
    return b"".join(line for answer in answers for line in sorted(answer.splitlines()))


def compile_cached(source: Path, cache: Path) -> str:
    """Objects are keyed by content: a checkout changes every timestamp, and asv makes many."""
    jaxlib = metadata.distribution("jaxlib")
    compiler = [*COMPILER, *FLAGS, f'-DKL_JAXLIB_VERSION="{jaxlib.version}"', *USER_FLAGS]
    command = [*compiler, "-I.", "-isystem", str(jaxlib.locate_file("jaxlib/include"))]
    key = hashlib.sha256(repr((compiler, str(source))).encode())
    key.update(identity(*compiler))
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


def link(objects: list[str], library: Path, runtime: Path) -> None:
    """An op's library finds the runtime by a relative path, and may leave no symbol undefined."""
    on_macos = sys.platform == "darwin"
    if library == runtime:
        flags = (
            ["-install_name", f"@rpath/{runtime.name}"] if on_macos else ["-soname", runtime.name]
        )
    else:
        origin = "@loader_path" if on_macos else "$ORIGIN"
        flags = ["-rpath", f"{origin}/{os.path.relpath(runtime.parent, library.parent)}"]
        objects = [*objects, str(runtime)]
    if not on_macos:  # There it is the default.
        flags += ["-z", "defs"]
    library.parent.mkdir(parents=True, exist_ok=True)
    command = [*COMPILER, "-shared", "-pthread", ",".join(["-Wl", *flags]), *USER_FLAGS]
    subprocess.run([*command, *objects, "-o", library], check=True)


class BuildKernels(build_ext):
    extensions: list[Extension]

    def run(self) -> None:
        if reason := obstacle():
            print(f"kernellib: building without the native kernels: {reason}", file=sys.stderr)
            self.extensions = []
        super().run()

    def build_extensions(self) -> None:
        cache = Path(os.environ.get("KERNELLIB_BUILD_CACHE") or self.build_temp)
        cache.mkdir(parents=True, exist_ok=True)
        cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
        with ThreadPoolExecutor(cores) as pool:
            compiling = {
                source: pool.submit(compile_cached, Path(source), cache)
                for library in self.extensions
                for source in library.sources
            }
        runtime = Path(self.get_ext_fullpath(RUNTIME))
        for library in sorted(self.extensions, key=lambda library: library.name != RUNTIME):
            objects = [compiling[source].result() for source in library.sources]
            link(objects, Path(self.get_ext_fullpath(library.name)), runtime)


class LeaveBenchmarksOpen(build_py):
    """Installs benchmarks/ as a namespace portion, so that it hides no folder of that name."""

    def find_package_modules(self, package: str, folder: str) -> list[tuple[str, str, str]]:
        modules = super().find_package_modules(package, folder)
        return [module for module in modules if module[:2] != ("benchmarks", "__init__")]


class WithData(Distribution):
    def has_data(self) -> bool:
        """An editable install asks by this name whether there are `data_files`."""
        return True


setup(
    # They are loaded with ctypes and use no Python API, so one build serves every Python.
    ext_modules=[
        Extension(name, sources, py_limited_api=True)
        for name, sources in sources_by_library().items()
    ],
    distclass=WithData,
    cmdclass={"build_ext": BuildKernels, "build_py": LeaveBenchmarksOpen},
    # From a wheel's folder of data, this leads into site-packages.
    data_files=[("../purelib/asv/plugins", ["kbench/asv_hooks/autoload/kbench_loader.py"])],
)
