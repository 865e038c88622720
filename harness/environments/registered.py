"""Interpreters of the user's own that stand for a release."""

from pathlib import Path

from harness.environments.cache import cache_folder
from harness.environments.environment import Environment
from harness.errors import BadInput, Fault
from harness.releases import Release


def _entry(release: Release) -> Path:
    return cache_folder() / "registered" / f"{release.version}.txt"


def registered(release: Release) -> Environment | None:
    entry = _entry(release)
    if not entry.exists():
        return None
    return Environment(Path(entry.read_text(encoding="utf-8")), isolated=True)


def register(release: Release, python: Path) -> None:
    try:
        Environment(python, isolated=True).verify(release)
    except Fault as fault:
        raise BadInput(f"{fault}. Name a Python that has torch {release.version}.") from None
    _entry(release).parent.mkdir(parents=True, exist_ok=True)
    _entry(release).write_text(str(python), encoding="utf-8")


def forget(release: Release) -> None:
    _entry(release).unlink(missing_ok=True)
