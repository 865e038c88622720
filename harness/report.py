"""What a run found, set against the record."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property

from harness.progress import say
from harness.releases import DEVICES
from harness.results.cells import CachedCell, Column
from harness.results.record import Comparison, Record
from harness.views import terminal
from harness.views.as_json import to_json
from harness.views.screen import echo, print_line


class Status(IntEnum):
    AS_EXPECTED = 0
    FINDING = 1
    COULD_NOT = 2
    INTERRUPTED = 130


@dataclass(frozen=True)
class Report:
    columns: Sequence[Column]
    earlier: Record
    stored_in: str = ""

    @cached_property
    def comparisons(self) -> list[Comparison]:
        return self.earlier.pair_with(self.columns)

    @cached_property
    def changes(self) -> list[Comparison]:
        return [pair for pair in self.comparisons if pair.before.verdict != pair.after.verdict]

    @property
    def ran(self) -> int:
        return sum(len(column.cells) for column in self.columns)

    @property
    def had_faults(self) -> bool:
        return any(not entry.expected for column in self.columns for entry in column.not_run)

    @property
    def status(self) -> Status:
        if self.changes:
            return Status.FINDING
        return Status.COULD_NOT if self.had_faults or not self.ran else Status.AS_EXPECTED

    @property
    def summary(self) -> str:
        if not self.ran:
            return "Nothing ran."
        counts = {
            "as recorded": len(self.comparisons) - len(self.changes),
            "changed": len(self.changes),
            "with no record to compare": self.ran - len(self.comparisons),
            "not run": sum(len(column.not_run) for column in self.columns),
        }
        listed = ", ".join(f"{count} {words}" for words, count in counts.items() if count)
        summary = f"Cells: {listed}."
        entries = (entry for column in self.columns for entry in column.entries)
        if cached := sum(isinstance(entry, CachedCell) for entry in entries):
            summary += f" {cached} are cached (*); --no-cache runs them again."
        return summary + (f" Recorded in {self.stored_in}." if self.stored_in else "")

    def show(self, as_json: bool = False) -> None:
        if as_json:
            print(to_json(self.columns, self.changes), flush=True)
            say(self.summary)
            return
        for device in DEVICES:
            columns = [column for column in self.columns if column.device == device]
            if any(column.cells for column in columns):
                echo(terminal.columns_text(columns))
            terminal.print_not_run(columns)
        self.show_changes()

    def show_changes(self) -> None:
        terminal.print_changes(self.changes)
        print_line(self.summary, "red" if self.status else "green", bold=True)
