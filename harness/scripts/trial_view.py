"""What `try` prints: ranges, what they do and do not show, and a block for a bug report."""

import json
import shlex
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import asdict
from itertools import groupby, pairwise

from harness.protection.stage import Change
from harness.results.cells import Cell, NotRun, Verdict
from harness.scripts.extent import counted, discarded, discarded_notes
from harness.scripts.trying import Attempt, Trial
from harness.views import spans as case_views
from harness.views.markdown.syntax import escape, table
from harness.views.screen import Text, wrapped
from harness.views.spans import NEXT_RELEASE, spans, state

LOOKS = case_views.LOOKS | {Verdict.NO_ERROR: ("", "no error", "blue")}
CAUTION = (
    '"No error" does not mean right. Gradients were not checked, and a release that raises nothing '
    "may train on wrong ones, so do not downgrade to be rid of the error."
)
NEXT_STEP = "`inplace-atlas explain` names the line that does the write."


def _kind(attempt: Attempt) -> Hashable:
    """The words of an in-place error change between releases. Other words tell causes apart."""
    entry = attempt.entry
    if isinstance(entry, NotRun):
        return entry.reason
    return entry.verdict, attempt.raises or entry.message


def _releases(attempts: Iterable[Attempt]) -> str:
    return ", ".join(map(str, spans([NotRun("", "", it.entry.torch, "", "") for it in attempts])))


def _least(attempts: Iterable[Attempt]) -> str:
    counts = {(it.extent.backward_passes, it.extent.steps) for it in attempts if it.extent}
    return ("at least " if len(counts) > 1 else "") + counted(*min(counts, default=(0, 0)))


def _rows(trial: Trial) -> Iterator[tuple[str, str, str]]:
    """Releases, their state, and the last one's message."""
    for _, group in groupby(trial.attempts, _kind):
        last = (alike := list(group))[-1].entry
        message = (last.message if isinstance(last, Cell) else last.reason).partition(" Hint: ")[0]
        if isinstance(last, Cell) and (last.verdict != Verdict.NO_ERROR or alike[-1].is_cut_short):
            message += f" (after {_least(alike)})"
        yield _releases(alike), state(last), message


def _warnings(trial: Trial) -> Iterator[str]:
    """What has to be said before anything else."""
    if trial.interrupted:
        yield "Cut short by Ctrl-C."
    cut = [(it.extent.reason, it) for it in trial.attempts if it.extent and it.is_cut_short]
    for reason in dict(cut):
        alike = [attempt for why, attempt in cut if why == reason]
        yield f"Cut short on torch {_releases(alike)} after {_least(alike)}, because {reason}."


def _conclusions(trial: Trial) -> Iterator[str]:
    telling = [attempt for attempt in trial.attempts if attempt.raises is not None]
    for before, after in pairwise(telling):
        if before.raises != after.raises:
            old, new = before.entry.torch, after.entry.torch
            what = "appears" if after.raises else "disappears"
            where = f"in {new}" if NEXT_RELEASE.get(old) == new else f"between {old} and {new}"
            unsure = ", as far as the script ran" * (before.is_cut_short or after.is_cut_short)
            yield f"The error {what} {where}{unsure}."
    for note in dict.fromkeys(note for attempt in trial.attempts for note in attempt.notes):
        yield f"On torch {_releases(it for it in trial.attempts if note in it.notes)}: {note}"
    if len(telling) < len(trial.attempts):
        yield "Where it failed in another way or was not seen in full, this error is not ruled out."
    if trial.untested:
        gaps = spans([NotRun("", "", torch, "", "") for torch in trial.untested])
        yield f"Not tested: {', '.join(map(str, gaps))}. Errors also disappear and come back."
    if any(state(attempt.entry) == Verdict.NO_ERROR for attempt in trial.attempts):
        yield CAUTION


def _changes(trial: Trial) -> list[Change]:
    return [change for attempt in trial.attempts for change in attempt.changes]


def trial_lines(trial: Trial) -> Iterator[str]:
    for warning in _warnings(trial):
        yield Text(wrapped(warning) + "\n", "yellow", bold=True).styled()
    for releases, shown, message in _rows(trial):
        _, words, colour = LOOKS[shown]
        yield Text(f"torch {releases}: {words}", colour, bold=True).styled()
        yield wrapped(message, "  ")
    yield ""
    yield from map(wrapped, [*_conclusions(trial), *discarded_notes(_changes(trial))])
    if any(attempt.raises for attempt in trial.attempts):
        yield NEXT_STEP
    if any(isinstance(attempt.entry, Cell) for attempt in trial.attempts):
        yield Text("\nFor a bug report:\n", bold=True).styled()
        yield Text(markdown(trial)).styled()


def markdown(trial: Trial) -> str:
    command = shlex.join([trial.script.path.name, *trial.script.arguments])
    lines = [[escape(where), LOOKS[shown][1], escape(said)] for where, shown, said in _rows(trial)]
    parts = [
        f"{escape(command)}, run by inplace-atlas:",
        table(["torch", "Outcome", "Message"], lines),
    ]
    return "\n\n".join([*parts, escape(" ".join(_conclusions(trial)))]).strip()


def trial_json(trial: Trial) -> str:
    entries = [attempt.entry for attempt in trial.attempts]
    notes = [*_warnings(trial), *_conclusions(trial), *discarded_notes(_changes(trial))]
    return json.dumps(
        {
            "cells": [entry for entry in entries if isinstance(entry, Cell)],
            "not_run": [entry for entry in entries if isinstance(entry, NotRun)],
            "untested": trial.untested,
            "looked": {it.entry.torch: asdict(it.extent) for it in trial.attempts if it.extent},
            "notes": notes,
            "protection": trial.script.protection.name,
            "discarded": discarded(_changes(trial)),
            "markdown": markdown(trial),
        },
        default=vars,
    )
