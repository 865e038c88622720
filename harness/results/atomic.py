"""Replaces files so that a kill or a full disk leaves each one whole, old or new."""

import os
from collections.abc import Mapping
from pathlib import Path

from harness.errors import BadInput


def replace_files(texts: Mapping[Path, str | bytes], durable: bool = True) -> None:
    """No file is replaced until all are written. One writer at a time: the drafts' names are
    fixed, so that the next write clears what a killed one left. Files that need not
    outlast a power cut are written faster without `durable`."""
    drafts = {path: path.with_name(f".{path.name}.draft") for path in texts}
    written = []
    try:
        for path, text in texts.items():
            content = text.encode() if isinstance(text, str) else text
            if not (path.exists() and path.read_bytes() == content):
                _write_draft(path, drafts[path], content, durable)
                written.append(path)
        for path in written:
            drafts[path].replace(path)
    finally:
        for draft in filter(Path.exists, drafts.values()):
            draft.unlink()


def _write_draft(path: Path, draft: Path, content: bytes, durable: bool) -> None:
    try:
        draft.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("wb") as file:
            file.write(content)
            if durable:
                file.flush()
                os.fsync(file.fileno())
    except OSError as error:
        raise BadInput(
            f"Cannot write {path}: {error.strerror}. It is as it was. Mend that and run again."
        ) from None
