"""An audit's findings."""

import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from spark_gpu_bind.auditing import page, scorers, stages, table
from spark_gpu_bind.auditing.counts import ScoringCounts
from spark_gpu_bind.auditing.records import ExecutorReport
from spark_gpu_bind.errors import AuditError


@dataclass(frozen=True, repr=False)
class AuditReport:
    """Who is on which GPU, as `audit` found it. It prints as a table, and a notebook shows HTML.

    Attributes:
        executors: Each executor, with its host's GPUs, the processes on them, and its latest tasks.
        problems: A sentence for each fault, such as a process on a GPU that it was not given.
        unknowns: A sentence for each thing that could not be checked.
        advice: A sentence for each stage that held a GPU and left it idle, and then for what held
            each scoring stage back, with the remedy.
        scorers: What the session's scorers did, as from `scoring_counts`.
    """

    executors: list[ExecutorReport]
    problems: list[str]
    unknowns: list[str]
    advice: list[str] = field(default_factory=list)
    scorers: list[ScoringCounts] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        """Whether no problem was found. Unknowns and advice do not count."""
        return not self.problems

    def check(self, *, unknown_ok: bool = True) -> None:
        """Raise if the audit found a problem.

        Args:
            unknown_ok: False also counts what could not be checked as a problem.

        Raises:
            AuditError: Its message has a line for each finding.
        """
        if findings := self.problems + ([] if unknown_ok else self.unknowns):
            raise AuditError("\n".join(findings))

    def to_dict(self) -> dict[str, Any]:
        """The whole report as dictionaries and lists, ready for JSON."""
        return asdict(self)

    def to_html(self) -> str:
        """The report and a timeline of each GPU's tasks and use, as HTML to put inside a page."""
        return page.fragment(
            self.executors, self.problems, self.unknowns, self.advice, self.scorers
        )

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Write `to_html` as a page that needs no other file.

        Args:
            path: A local file, which is replaced if it exists.

        Raises:
            OSError: The file cannot be written.
        """
        Path(path).write_text(page.document(self.to_html()), encoding="utf-8")

    _repr_html_ = to_html

    def __repr__(self) -> str:
        lines = table.as_text([table.HEADINGS, *table.rows(self.executors)])
        if use := stages.rows(self.executors):
            lines += ["", *table.as_text([stages.HEADINGS, *use]), ""]
        if scored := scorers.rows(self.scorers):
            lines += [""] * (not use) + [*table.as_text([scorers.HEADINGS, *scored]), ""]
        lines += [f"PROBLEM: {text}" for text in self.problems] or ["No problem found."]
        lines += [f"UNKNOWN: {text}" for text in self.unknowns]
        return "\n".join(lines + [f"ADVICE: {text}" for text in self.advice])
