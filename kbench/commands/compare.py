"""The command line of `kbench compare`, and its exit codes."""

import argparse
import dataclasses
from collections.abc import Sequence
from time import monotonic

from ..errors import NothingMatches
from ..measure import choice, substitution
from ..measure.causes.inquiry import Inquiry
from ..measure.choice import Choice
from ..measure.comparison import Comparison, left_out
from ..measure.options import Options
from ..measure.testbed import Testbed
from ..model.arms import Arm
from ..model.cases import Case
from ..model.changes import Change
from ..model.verdicts import Status
from ..project import suite_edits
from ..project.environment import platform_of
from ..project.log import say
from ..project.project import Project
from ..project.settings import Settings
from ..report import profiles
from ..report.compare import CompareReport
from ..stats.design import gate
from ..system import safeguards
from . import entry
from .arguments import (
    add_cluster,
    add_profile,
    add_selection,
    fraction,
    positive,
    with_cluster,
    writable_file,
)
from .compared_arms import DoesNotBuild, Side, build_both

BISECT_SKIPS = 125  # Also the status of a commit that does not build.
LEAST_BUDGET_SECONDS, BUDGET_SECONDS_FOR_A_CASE = 170, 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Exits 0 when clear; 1 when a case is slower, lost, or fails only at B; 2 on "
        "wrong use or kbench's own trouble; 3 when a case was not judged, or none matched; and "
        "125 when a commit does not build."
    )
    add = parser.add_argument
    add("a", metavar="A", help="the commit to compare against")
    add("b", metavar="B", nargs="?", help="the commit to judge (default: the working tree)")
    instead = parser.add_mutually_exclusive_group().add_argument
    instead("--jax", action="store_true", help="A and B are JAX versions, under the working tree")
    instead(
        "--settings",
        action="store_true",
        help="A and B are environment variables, as 'NAME=VALUE' or '', under the working tree",
    )
    instead(
        "--cases",
        action="store_true",
        help="A and B are parts of a name: each case that has A is compared with the one that "
        "has B in its place, in the working tree",
    )
    add_selection(parser)
    add_profile(parser)
    add_cluster(parser)
    add("--json", metavar="FILE", type=writable_file, help="write every result as JSON")
    add("--markdown", metavar="FILE", type=writable_file, help="write the table for a pull request")
    add(
        "--threshold",
        type=fraction,
        default=0.05,
        help="the change that counts, as 5%% or 0.05 (default: 5%%)",
    )
    add(
        "--budget",
        metavar="SECONDS",
        type=positive,
        help=f"the time for measuring (default: {BUDGET_SECONDS_FOR_A_CASE} for each case, "
        f"and at least {LEAST_BUDGET_SECONDS})",
    )
    add("--allow-lost", action="store_true", help="pass a case that runs at A and not at B")
    add(
        "--bisect",
        action="store_true",
        help="for `git bisect run`: an unsure case exits 125, and kbench's own trouble 128",
    )
    add(
        "--whole-processes",
        action="store_true",
        help="never run A and B at once, for a device that admits one process (as on a TPU)",
    )


def _suite_edits(
    project: Project, args: argparse.Namespace, a: Arm, b: Arm
) -> dict[str, list[str]]:
    """Returns, for each arm that is a commit, the suite's files that differ from those run."""
    if args.settings or args.jax or args.cases:
        return {}
    repo = project.repo
    places = project.layout.places
    commits = {"A": a.commit, "B": b.commit} if args.b else {"A": a.commit}
    return {name: suite_edits.since(repo, commit, places) for name, commit in commits.items()}


def _measure(
    testbed: Testbed, a: Side, b: Side, cases: Sequence[Case], args: argparse.Namespace
) -> list[Change]:
    """Returns each case's change, with its causes or its reason as a report may show them."""
    project, settings = (
        testbed.project,
        b.project.settings.with_variables(a.project.compared_settings),
    )
    budget = args.budget or max(LEAST_BUDGET_SECONDS, BUDGET_SECONDS_FOR_A_CASE * len(cases))
    deduplicate = settings.deduplicate and not args.cases
    comparison = Comparison([a.arm, b.arm], gate(args.threshold, len(cases)), deduplicate)
    # A cause may show the values that the arms' titles show.
    named = *project.rules.declared, *a.project.compared_settings, *b.project.compared_settings
    rules = dataclasses.replace(project.rules, declared=named)

    changes = []
    with testbed.runner(
        platform_of(b.env), Options(whole_processes=args.whole_processes)
    ) as runner:
        for event in comparison.run(runner, cases, budget):
            if isinstance(event, Change):
                changes.append(event)
            else:
                say(f"{event.how_far}, at most {event.most_seconds_left:.0f} s left")
        inquiry = Inquiry(runner, project.repo, rules, records=bool(args.profile))
        causes = inquiry.causes(changes, a.arm, b.arm)
    if args.profile:
        say(profiles.save(args.profile, inquiry.recorded))
    if any(change.verdict == "failed" for change in changes):
        safeguards.require_disk_space(project.env_dir)  # Then the commit is not to blame.

    def reportable(change: Change) -> Change:
        reason = settings.publishable(b.project.settings.publishable(change.reason))
        return dataclasses.replace(change, reason=reason, causes=causes.get(change.case))

    return list(map(reportable, changes))


def _between_arms(
    testbed: Testbed, a: Side, b: Side, chosen: Choice, args: argparse.Namespace
) -> list[Change]:
    # Between two environments or settings, even plain JAX may differ.
    patterns = (args.bench or []) if a.arm.runtime == b.arm.runtime else None
    skipped = {case: left_out(case, platform_of(b.env), patterns) for case in chosen.cases}
    changes = _measure(testbed, a, b, [case for case in skipped if not skipped[case]], args)
    return [*changes, *filter(None, skipped.values())]


def _between_cases(
    testbed: Testbed, a: Side, b: Side, chosen: Choice, args: argparse.Namespace
) -> list[Change]:
    partners = substitution.pairs(chosen.suite, chosen.cases, args.a, args.b)
    if not any(partners.values()):
        raise NothingMatches(
            f"no two cases have names that differ only in {args.a!r} and {args.b!r}; "
            "`kbench list` prints the names"
        )
    substitutes, skipped = {}, []
    for case, partner in partners.items():
        both = filter(None, (case, partner))
        if reason := substitution.why_incomparable(case, partner):
            skipped.append(Change(case=case, verdict="skipped", ended_at="B", reason=reason))
        elif skips := [*filter(None, (left_out(each, platform_of(b.env), None) for each in both))]:
            skipped.append(dataclasses.replace(skips[0], case=case))
        elif partner:
            substitutes[case] = partner
    b = b._replace(arm=dataclasses.replace(b.arm, substitutes=substitutes))

    def of_the_pair(change: Change) -> Change:
        verdict = "skipped" if change.verdict == "lost" else change.verdict  # B never ran it.
        return dataclasses.replace(change, verdict=verdict, case_at_b=partners[change.case])

    return list(map(of_the_pair, [*_measure(testbed, a, b, list(substitutes), args), *skipped]))


def _compare(testbed: Testbed, args: argparse.Namespace) -> CompareReport:
    project = testbed.project
    _ = project.settings.deduplicate  # A wrong value is refused before anything is built.
    a, b = build_both(project, args)
    of_b = dataclasses.replace(testbed, project=b.project)
    chosen = choice.discover(of_b, b.env, [b.arm.commit, a.arm.commit], args.bench)
    edits = _suite_edits(project, args, a.arm, b.arm)

    started = monotonic()
    changes = (_between_cases if args.cases else _between_arms)(testbed, a, b, chosen, args)
    return CompareReport(
        a.arm.title,
        b.arm.title,
        args.threshold,
        seconds=round(monotonic() - started, 1),
        changes=changes,
        suite_cases=len(chosen.suite),
        allow_lost=args.allow_lost,
        suite_edits=edits,
    )


def exit_status(report: CompareReport, bisect: bool) -> int:
    if not bisect or report.status is Status.SLOWER:
        return report.status
    # An unsure case that passes may still have the slowdown that the bisection seeks.
    is_unsure = any(change.verdict == "unsure" for change in report.changes)
    return Status.CLEAR if report.status is Status.CLEAR and not is_unsure else BISECT_SKIPS


def compared(args: argparse.Namespace, settings: Settings) -> tuple[int, list[str]]:
    """Runs the command. Returns its exit status, and why it has no report, if it has none."""
    try:
        with entry.measuring(args.config, with_cluster(args, settings)) as testbed:
            report = _compare(testbed, args)
    except DoesNotBuild as error:
        safeguards.say(f"kbench: {error}")
        return BISECT_SKIPS, [error.with_its_cause, str(error)]
    except NothingMatches as error:
        if args.bisect:
            raise
        safeguards.say(f"kbench: {error}")
        return Status.NOT_JUDGED, [str(error)]
    if args.json:
        safeguards.write_text(args.json, report.json())
    if args.markdown:
        safeguards.write_text(args.markdown, report.markdown())
    print(report.text(settings.prints_in_colour))
    return exit_status(report, args.bisect), []


def main(args: argparse.Namespace, settings: Settings) -> int:
    status, _ = compared(args, settings)
    return status
