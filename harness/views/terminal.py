"""Coloured tables for the terminal. A table library would take longer than all else in `show`."""

import os
import re
import sys
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import click

from harness.cases import Case
from harness.results.cells import CachedCell, Cell, Column, Verdict
from harness.views.spans import LOOKS, Entry, Span, boundaries, measured_devices, rows, spans, state

MAX_GRID_COLUMNS = 3  # a fourth would wrap in most terminals
CONTROL_CHARACTER = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")


class Text(NamedTuple):
    words: str
    colour: str | None = None
    bold: bool = False
    reverse: bool = False

    def padded(self, width: int = 0) -> str:
        words = CONTROL_CHARACTER.sub("?", self.words)
        if self.colour or self.bold:
            words = click.style(words, self.colour, bold=self.bold, reverse=self.reverse)
        return words + " " * (width - len(self.words))


def _echo(text: str) -> None:
    click.echo(text, color=False if os.environ.get("NO_COLOR") else None)


def _has_symbols() -> bool:
    return sys.stdout.encoding.lower().startswith("utf")


def _label(*entries: Entry) -> Text:
    """For entries of one state."""
    shown = state(entries[0])
    symbol, words, colour = LOOKS[shown]
    mark = " *" if any(isinstance(entry, CachedCell) for entry in entries) else ""
    words = f"{symbol} {words}" if _has_symbols() else words
    loud = shown == Verdict.WRONG_GRADIENT
    return Text(words + mark, colour, bold=loud, reverse=loud)


def print_table(headings: Sequence[str], lines: Iterable[Sequence[str | Text]]) -> None:
    table = [[Text(heading, bold=True) for heading in headings]]
    table += [[Text(item) if isinstance(item, str) else item for item in line] for line in lines]
    widths = [max(len(item.words) for item in column) for column in zip(*table, strict=True)]
    padded = ("  ".join(map(Text.padded, line, widths)).rstrip() for line in table)
    _echo("\n".join(padded) + "\n")


def print_line(words: str, colour: str | None = None, bold: bool = False) -> None:
    _echo(Text(words, colour, bold).padded())


def print_columns(columns: Sequence[Column]) -> None:
    """A grid for a few releases, and ranges for many."""
    grid = len(columns) <= MAX_GRID_COLUMNS
    lines: list[list[str | Text]] = []
    for (case, variant), row in rows(columns).items():
        start: list[str | Text] = [case if variant == "broken" else "", variant]
        if grid:
            lines.append([*start, *map(_label, row)])
            continue
        for span in spans(row):
            lines.append([*start, _label(*span.entries), str(span)])
            start = ["", ""]
    headings = [column.torch for column in columns] if grid else ["verdict", "torch"]
    print_table([f"case ({columns[0].device})", "variant", *headings], lines)


def print_not_run(columns: Sequence[Column]) -> None:
    """Each reason once, with the cases and releases that it applies to."""
    affected: dict[tuple[str, str], dict[str, Entry]] = {}
    for column in columns:
        whole = not column.cells and len({entry.reason for entry in column.not_run}) == 1
        for entry in column.not_run:
            what = "" if whole else f"{entry.case} {entry.variant} on "
            affected.setdefault((what, entry.reason), {})[entry.torch] = entry
    for (what, reason), entries in affected.items():
        releases = ", ".join(map(str, spans(entries.values())))
        print_line(f"not run: {what}torch {releases} ({columns[0].device}): {reason}", "yellow")


def print_record(by_device: dict[str, list[Column]], in_full: Sequence[Case]) -> None:
    """The table, or else the cases `in_full`."""
    measured = measured_devices(by_device)
    shown = list(measured.values()) or [by_device["cpu"]]
    if in_full:
        tables = [rows(columns) for columns in shown]
        for case in in_full:
            _print_case(case, tables)
    else:
        for columns in shown:
            print_columns(columns)
    for device in by_device:
        if device not in measured:
            print_line(f"{device.upper()}: not run on any release.")


def _print_case(case: Case, tables: Iterable[dict[tuple[str, str], list[Entry]]]) -> None:
    """One case in full: its reports, and each range's message."""
    print_line(f"{case.name}: {case.title}", bold=True)
    print_line("\n".join([f"mechanism: {case.mechanism}", *case.reports, ""]))
    for table in tables:
        for variant in case.variants:
            row = table[case.name, variant]
            print_line(", error ".join([f"{variant} ({row[0].device})", *boundaries(row)]))
            for span in spans(row, key=_wording):
                _echo(f"  {_label(span.first).padded()} {_detail(span).padded()}")
        print_line("")


def _wording(entry: Entry) -> tuple[str, str]:
    if not isinstance(entry, Cell):
        return state(entry), entry.reason
    # How far off a gradient is differs with each release's random numbers.
    return entry.verdict, "" if entry.verdict == Verdict.WRONG_GRADIENT else entry.message


def _detail(span: Span) -> Text:
    last = span.last
    message = last.message if isinstance(last, Cell) else last.reason
    if state(last) == Verdict.WRONG_GRADIENT and last is not span.first:
        message = f"on {last.torch}, {message}"
    return Text(f"{span}: {message}" if message else str(span))
