"""Questions for git, with one clear line in place of each of its failures."""

import hashlib
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

from ..errors import KbenchError

# With a fixed author and date, the same files give the same commit, whose build asv has cached.
SNAPSHOT_IDENTITY = {
    f"GIT_{role}_{key}": value
    for role in ("AUTHOR", "COMMITTER")
    for key, value in {"NAME": "kbench", "EMAIL": "kbench@localhost", "DATE": "@0 +0000"}.items()
}


def require_git() -> str:
    if not (path := shutil.which("git")):
        raise KbenchError("git is not on the PATH; install it")
    return path


def command(repo: Path, *args: str, **variables: str) -> list[str]:
    """Returns the words that run git there, with these variables beside the inherited ones."""
    assignments = [f"{name}={value}" for name, value in variables.items()]
    prefix = ["/usr/bin/env", *assignments] if assignments else []
    return [*prefix, require_git(), "-C", str(repo), *args]


def run(repo: Path, *args: str, **variables: str) -> str:
    # As bytes, since text mode would take a carriage return in a subject for the end of a line.
    done = subprocess.run(command(repo, *args, **variables), capture_output=True)
    output, errors = (stream.decode(errors="replace") for stream in (done.stdout, done.stderr))
    if done.returncode:
        lines = errors.strip().splitlines() or [f"exit status {done.returncode}"]
        # After a refused push, git's own last line does not say why.
        tellers = "remote: error: ", "fatal: ", " ! "
        causes = (x.removeprefix(start) for start in tellers for x in lines if x.startswith(start))
        raise KbenchError(f"git {args[0]} failed: {next(causes, lines[-1]).strip()}")
    return output.strip()


def exists(repo: Path, revision: str) -> bool:
    try:
        run(repo, "rev-parse", "--verify", "--quiet", "--end-of-options", f"{revision}^{{commit}}")
    except KbenchError:
        return False
    return True


def is_in_a_repository(folder: Path) -> bool:
    asked = subprocess.run(command(folder, "rev-parse", "--git-dir"), capture_output=True)
    return not asked.returncode


def _without_ancestry(revision: str) -> str:
    return re.sub(r"(~\d*|\^)+$", "", revision)


def _unknown(repo: Path, revision: str) -> KbenchError:
    if run(repo, "rev-parse", "--is-shallow-repository") == "true":
        return KbenchError(
            f"{revision!r} is not in this shallow clone; run `git fetch --unshallow` first"
        )
    return KbenchError(f"unknown revision {revision!r}")


def resolve(repo: Path, revision: str) -> str:
    if not exists(repo, revision):
        raise _unknown(repo, revision)
    return run(repo, "rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}")


def commits(repo: Path, spec: str, notify: Callable[[str], None]) -> list[str]:
    """The first-parent commits of a range, newest first. One that is too long is cut short."""
    try:
        words = shlex.split(spec)
    except ValueError as error:
        raise KbenchError(f"cannot read the range {spec!r}: {error}") from None
    try:
        return run(repo, "rev-list", "--first-parent", *words, "--").split()
    except KbenchError:
        if len(words) != 1:
            raise
    ends = [end.removesuffix("^!") or "HEAD" for end in re.split(r"\.{2,3}", words[0], maxsplit=1)]
    start, end = ends[0], ends[-1]
    if not exists(repo, end):
        raise _unknown(repo, end)
    shallow = run(repo, "rev-parse", "--is-shallow-repository") == "true"
    if shallow or len(ends) == 1 or not exists(repo, _without_ancestry(start)):
        raise _unknown(repo, start)
    history = run(repo, "rev-list", "--first-parent", end, "--").split()
    notify(f"{spec} is longer than the history; taking all {len(history)} commits")
    return history


def title(repo: Path, commit: str) -> str:
    return f"{commit[:8]} {run(repo, 'log', '-1', '--no-show-signature', '--format=%s', commit)}"


def commit_address(repo: Path) -> str | None:
    """Returns what to put before a hash to reach its diff on the forge, without credentials."""
    remotes = run(repo, "remote").split()
    if not remotes:
        return None
    url = run(repo, "remote", "get-url", "--", "origin" if "origin" in remotes else remotes[0])
    if short_form := re.fullmatch(r"((?:[^/@]+@)?[\w.-]{2,}):(?!//)/?(.+)", url):
        url = f"ssh://{short_form[1]}/{short_form[2]}"
    match = re.fullmatch(r"(https?|ssh|git)://(?:.*@)?([\w.-]+)(:\d+)?(/[\w./~%+-]+)", url)
    if not match:
        return None
    scheme, host, port, path = match.groups("")
    site = f"{scheme}://{host}{port}" if scheme.startswith("http") else f"https://{host}"
    page = "commits" if host == "bitbucket.org" else "commit"
    return f"{site}{path.rstrip('/').removesuffix('.git')}/{page}/"


def working_tree(repo: Path) -> str:
    """Returns a commit, on no branch, of all that git does not ignore. The index is untouched."""
    head = resolve(repo, "HEAD")
    index = repo / run(repo, "rev-parse", "--git-path", "index")
    with tempfile.TemporaryDirectory() as folder:
        own_index = f"{folder}/index"
        if index.exists():
            shutil.copy2(index, own_index)
        run(repo, "add", "--all", GIT_INDEX_FILE=own_index)
        tree = run(repo, "write-tree", GIT_INDEX_FILE=own_index)
    if tree == run(repo, "rev-parse", "HEAD^{tree}"):
        return head
    flags = "--no-gpg-sign", "-p", head, "-m", "The working tree"
    return run(repo, "commit-tree", *flags, tree, **SNAPSHOT_IDENTITY)


def _add_submodules(checkout: Path, modules: Path) -> None:
    """Each comes from the user's own copy in `modules`, if that has its commit."""
    if not (checkout / ".gitmodules").exists():
        return
    for entry in run(checkout, "config", "--file=.gitmodules", "--null", "--list").split("\0"):
        key, _, path = entry.partition("\n")
        if not key.endswith(".path") or not (tree := run(checkout, "ls-tree", "HEAD", "--", path)):
            continue
        name = key.removeprefix("submodule.").removesuffix(".path")
        settings = ["-c", "protocol.file.allow=always"]
        if (local := modules / name).is_dir() and exists(local, tree.split()[2]):
            run(checkout, "config", f"submodule.{name}.url", str(local))
        run(checkout, *settings, "submodule", "update", "--init", "--checkout", "--", path)
        _add_submodules(checkout / path, local / "modules")


def check_out_with_own_submodules(repo: Path, commit: str, target: Path) -> bool:
    """Makes `target` anew. It does nothing, and returns False, if `repo` holds no submodule."""
    modules = (repo / run(repo, "rev-parse", "--git-common-dir")).resolve() / "modules"
    if not modules.is_dir():
        return False
    shutil.rmtree(target, ignore_errors=True)
    run(repo, "clone", "--quiet", "--shared", "--no-checkout", "--", ".", str(target))
    run(target, "checkout", "--quiet", "--detach", commit)
    _add_submodules(target, modules)
    return True


def clone(url: str, parent: Path) -> Path:
    """An up-to-date clone of `url` under `parent`, which keeps its results from run to run."""
    if Path(url).exists():
        url = str(Path(url).resolve())
    name = re.sub(r"[^\w.-]", "_", re.split(r"[/:]", url.rstrip("/"))[-1].removesuffix(".git"))
    target = parent / f"{name}-{hashlib.sha256(url.encode()).hexdigest()[:8]}"
    parent.mkdir(parents=True, exist_ok=True)
    if not target.exists():
        # A clone that was killed half-way must not pass for a whole one.
        partial = target.with_name(f"{target.name}.partial")
        shutil.rmtree(partial, ignore_errors=True)
        run(parent, "clone", "--quiet", "--", url, partial.name)
        run(partial, "checkout", "--quiet", "--detach")
        partial.rename(target)
    if Path(run(target, "rev-parse", "--show-toplevel")) != target.resolve():
        # git would take the repository around it for the one to fetch into.
        raise KbenchError(f"{target} is no longer a clone; move it away")
    run(target, "fetch", "--force", "--tags", "origin", "+refs/heads/*:refs/heads/*")
    run(target, "fetch", "origin", "HEAD")
    run(target, "checkout", "--quiet", "--detach", "FETCH_HEAD")
    return target
