"""Runs incidents, counts every answer, and prints the table."""

import argparse
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from .traffic import CannotStage, Record, Traffic, busy_loops, call

MIN_RIGHT = 0.95
MAX_WRONG = 0.01
MAX_HEALTHY_ACCUSED = 0.005
MIN_QUICK_INCIDENTS = 0.8
OWN_WORK = ("long_prompt", "long_answer", "unknown")


@dataclass
class Run:
    """What one run of one incident came to."""

    staged: list[Record] = field(default_factory=list)
    calm: list[Record] = field(default_factory=list)
    headline: Record = field(default_factory=dict)
    # What a right answer must have besides the cause, such as its rank.
    names: Record = field(default_factory=dict)
    holds: Callable[[Record], bool] = lambda _: True

    def end(self, traffic: Traffic, calm_requests: int) -> None:
        """Reads the incident's records, and then those of some calm requests that follow it."""
        self.staged = traffic.records(traffic.staged)
        self.headline = call(traffic.monitor_port, "/debug/overview")["finding"]
        traffic.calmly(calm_requests)
        self.calm = traffic.records(traffic.calm)


Stage = TypeVar("Stage", bound=Run)


@dataclass
class Incident(Generic[Stage]):
    """Of a pair of causes, a right answer has either as its `cause`, and both among its `causes`."""

    stage: Callable[[Stage], None]
    causes: tuple[str, ...]

    @property
    def name(self) -> str:
        return self.stage.__name__


def incident(incidents: list[Incident[Stage]], *causes: str) -> Callable[[Callable[[Stage], None]], None]:
    return lambda stage: incidents.append(Incident(stage, causes))


@dataclass
class Row:
    """One incident over all its runs."""

    causes: tuple[str, ...]
    answers: Counter[str] = field(default_factory=Counter)

    def answer(self, record: Record, run: Run) -> str:
        """It is `right`, `unknown`, or the wrong answer itself."""
        if record["cause"] not in self.causes:
            return str(record["cause"])
        has_all = set(self.causes) <= {listed["cause"] for listed in record["causes"]}
        is_named = all(record[key] == name for key, name in run.names.items())
        return "right" if has_all and is_named and run.holds(record) else f"{record['cause']}, misnamed"

    @property
    def wrong(self) -> Counter[str]:
        return Counter({answer: count for answer, count in self.answers.items() if answer not in ("right", "unknown")})


@dataclass
class Table:
    verbose: bool
    rows: dict[str, Row] = field(default_factory=dict)
    # A calm request can only be late because this machine was busy.
    calm_misses: Row = field(default_factory=lambda: Row(("cpu_starved",)))
    healthy: int = 0
    healthy_accused: int = 0

    def run(self, incident: Incident[Stage], stage: Stage) -> None:
        try:
            incident.stage(stage)
        except CannotStage as reason:
            print(f"{incident.name} is left out: {reason}")
            return
        self.note(f"{incident.name}: {stage.headline['headline']}")
        row = self.rows.setdefault(incident.name, Row(incident.causes))
        for record in stage.staged + stage.calm:
            assert sum(record["parts"].values()) == record["e2e_ns"], record
        for record in stage.staged:
            self.score(row, record, stage)
        for record in stage.calm:
            self.score(self.calm_misses, record, Run())
            self.healthy += not record["missed"]
            if not record["missed"] and record["factor"] not in OWN_WORK:
                self.healthy_accused += 1
                self.note(f"  healthy: {record['explanation']}")

    def score(self, row: Row, record: Record, run: Run) -> None:
        if record["missed"]:
            answer = row.answer(record, run)
            row.answers[answer] += 1
            if answer != "right":
                listed = {each["cause"]: round(each["ns"] / 1e6) for each in record["causes"]}
                self.note(f"  {answer}: {record['explanation']} {record['process']} {listed}")

    def note(self, line: str) -> None:
        if self.verbose:
            print(line, flush=True)

    def report(self, quick: bool) -> bool:
        """Prints the table, and says whether it passes."""
        print(f"\n{'incident':<34}{'staged cause':<22}{'missed':>7}{'right':>7}{'unknown':>9}  wrong")
        rows = self.rows | {"calm requests": self.calm_misses}
        for name, row in rows.items():
            wrong = ", ".join(f"{count} {answer}" for answer, count in row.wrong.items())
            counts = f"{row.answers.total():>7}{row.answers['right']:>7}{row.answers['unknown']:>9}"
            print(f"{name:<34}{' + '.join(row.causes):<22}{counts}  {wrong}")
        missed = sum(row.answers.total() for row in rows.values())
        right = sum(row.answers["right"] for row in rows.values())
        wrong_count = sum(row.wrong.total() for row in rows.values())
        print(f"\nOf {missed} missed requests, {right} got the staged cause and {wrong_count} a wrong one.")
        print(f"Of {self.healthy} healthy requests, {self.healthy_accused} were said to have lost time.")
        mostly_right = sum(2 * row.answers["right"] > row.answers.total() for row in self.rows.values())
        print(f"{mostly_right} of {len(self.rows)} incidents were mostly right.")
        if quick:
            return mostly_right >= MIN_QUICK_INCIDENTS * len(self.rows)
        is_accurate = right >= MIN_RIGHT * missed and wrong_count < MAX_WRONG * missed
        all_staged = all(row.answers for row in self.rows.values())
        return is_accurate and all_staged and self.healthy_accused < MAX_HEALTHY_ACCUSED * self.healthy


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("binary")
    parser.add_argument("--runs", type=int, default=3, help="runs of each incident")
    parser.add_argument(
        "--quick", action="store_true", help="one run of each, and pass if four fifths are mostly right"
    )
    parser.add_argument("--busy", action="store_true", help="keep a busy process on every core throughout")
    parser.add_argument("--only", nargs="+", metavar="INCIDENT")
    parser.add_argument("--verbose", action="store_true", help="print headlines, and each answer that is not right")


def chosen(incidents: Sequence[Incident[Stage]], arguments: argparse.Namespace) -> list[Incident[Stage]]:
    return [each for each in incidents if not arguments.only or each.name in arguments.only]


@contextmanager
def machine(arguments: argparse.Namespace) -> Iterator[None]:
    with busy_loops(sorted(os.sched_getaffinity(0)) if arguments.busy else []):
        yield
