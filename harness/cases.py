"""Reads case files without running them."""

import ast
import difflib
import functools
import importlib.util
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from harness.atlas import Atlas
from harness.errors import BadInput
from harness.fingerprint import fingerprint
from harness.outside import reaches_outside

MAX_CASE_BYTES = 1_000_000
REQUIRED_FUNCTIONS = ("broken", "fixed", "reference")
VARIANTS = ("broken", "thread_fix", "fixed")
MECHANISMS = (
    "backward-writes-saved-tensor",
    "operator-writes-its-input",
    "optimizer-step-before-backward",
    "saved-index-overwritten",
    "saved-output-overwritten",
)


@dataclass(frozen=True)
class Case:
    name: str
    path: Path
    source: str
    code: str  # the fingerprint
    title: str
    mechanism: str
    reports: list[str]
    needs: str
    sizes: dict[str, tuple[int, int]]
    variants: tuple[str, ...]

    @property
    def smallest_sizes(self) -> dict[str, int]:
        return {name: low for name, (low, _) in self.sizes.items()}

    @functools.cached_property
    def self_contained(self) -> bool:
        body = ast.parse(self.source).body
        return not reaches_outside(node for node in body if not _assigns_metadata(node))

    def supports(self, torch: str) -> bool:
        return not self.needs or torch in SpecifierSet(self.needs)


def case_paths(atlas: Atlas, wanted: Sequence[str] = ()) -> list[Path]:
    """The files of the cases with these names or paths; all of the atlas if there are none."""
    known = {path.stem: path for path in atlas.case_files}
    if not (wanted or known):
        raise BadInput(f"There is no case file in {atlas.cases}. Restore them from git.")
    return [_locate(text, known) for text in wanted] or list(known.values())


def select_cases(atlas: Atlas, wanted: Sequence[str] = ()) -> list[Case]:
    cases: dict[str, Case] = {}
    for case in map(load_case, case_paths(atlas, wanted)):
        if not cases.setdefault(case.name, case).path.samefile(case.path):
            raise BadInput(f"Two of these files are named {case.name}. Run them one at a time.")
    return list(cases.values())


def _locate(text: str, known: dict[str, Path]) -> Path:
    if text in known:
        return known[text]
    if Path(text).is_file():
        return Path(text).absolute()
    close = difflib.get_close_matches(text, known, n=1)
    hint = f"Did you mean {close[0]}? " if close else ""
    raise BadInput(
        f"There is no case or file named {text!r}. {hint}`inplace-atlas show` lists the cases."
    )


def load_case(path: Path) -> Case:
    try:
        if path.stat().st_size > MAX_CASE_BYTES:
            raise BadInput(f"{path} is over {MAX_CASE_BYTES:,} bytes. Cut the case down.")
        return _case_from(path, path.read_bytes())
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}. Check the file.") from None


@functools.lru_cache(maxsize=2048)  # recording reads each file before and after the run
def _case_from(path: Path, content: bytes) -> Case:
    source, tree = _parse(path, content)
    functions = {node.name for node in tree.body if isinstance(node, ast.FunctionDef)}
    assignment = next(filter(_assigns_metadata, tree.body), None)
    metadata, problems = _read_metadata(assignment)
    problems += [f"no function `{name}`" for name in REQUIRED_FUNCTIONS if name not in functions]
    if problems:
        raise BadInput(
            f"{path} is not a valid case: {'; '.join(problems)}. docs/cases.md has the format."
        )
    sizes = {name: (low, high) for name, (low, high) in metadata["sizes"].items()}
    # A new title or report address changes no verdict, so it must not make cells stale.
    statements = [node for node in tree.body if node is not assignment]
    return Case(
        name=path.stem,
        path=path,
        source=source,
        code=fingerprint(statements, (sorted(sizes.items()), metadata["needs"])),
        variants=tuple(name for name in VARIANTS if name in functions),
        **{**metadata, "sizes": sizes},
    )


def _parse(path: Path, content: bytes) -> tuple[str, ast.Module]:
    try:
        source = importlib.util.decode_source(content)
        tree = ast.parse(source, path.name)
        compile(tree, path.name, "exec")  # finds what parsing does not, such as a stray `return`
    except (SyntaxError, ValueError, RecursionError) as error:
        raise BadInput(
            f"{path} does not parse: {error}. Correct it, save it as UTF-8 and run again."
        ) from None
    return source, tree


def _assigns_metadata(node: ast.stmt) -> bool:
    return isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "CASE"


def _is_text(value: object) -> bool:
    return isinstance(value, str) and bool(value.strip())


def _are_addresses(value: object) -> bool:
    return isinstance(value, list) and all(
        isinstance(item, str) and item.startswith(("https://", "http://")) for item in value
    )


def _is_specifier(value: object) -> bool:
    try:
        return isinstance(value, str) and SpecifierSet(value) is not None
    except InvalidSpecifier:
        return False


def _are_ranges(value: object) -> bool:
    return isinstance(value, dict) and all(
        isinstance(name, str)
        and isinstance(bounds, (list, tuple))
        and [type(bound) for bound in bounds] == [int, int]
        and bounds[0] <= bounds[1]
        for name, bounds in value.items()
    )


METADATA: dict[str, tuple[Callable[[object], bool], str]] = {
    "title": (_is_text, "one line of text"),
    "mechanism": (MECHANISMS.__contains__, f"one of {', '.join(MECHANISMS)}"),
    "reports": (_are_addresses, "a list of web addresses"),
    "needs": (_is_specifier, "a range of releases, such as '>=1.1'"),
    "sizes": (_are_ranges, "a dict of name: (smallest, largest)"),
}


def _read_metadata(assignment: ast.stmt | None) -> tuple[dict[str, Any], list[str]]:
    if not isinstance(assignment, ast.Assign):
        return {}, ["no `CASE = {...}`"]
    try:
        metadata = {"needs": "", **ast.literal_eval(assignment.value)}
    except (ValueError, TypeError):
        return {}, [f"CASE on line {assignment.lineno} must be a dict of literals"]
    problems = [f"CASE has the unknown key {key!r}" for key in metadata if key not in METADATA]
    return metadata, problems + [
        f"CASE[{key!r}] must be {expected}"
        for key, (is_valid, expected) in METADATA.items()
        if not is_valid(metadata.get(key))
    ]
