"""What `--json` prints."""

import json
from collections.abc import Sequence

from harness.results.cells import CachedCell, Column
from harness.results.record import Comparison


def to_json(columns: Sequence[Column], changes: Sequence[Comparison] = ()) -> str:
    """Cells that did not run are listed apart, so that none can be taken for a verdict."""
    return json.dumps(
        {
            "cells": [
                {**vars(cell), "cached": isinstance(cell, CachedCell)}
                for column in columns
                for cell in column.cells
            ],
            "not_run": [entry for column in columns for entry in column.not_run],
            "changes": changes,
        },
        default=vars,
    )
