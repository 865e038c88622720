"""Sees the refusals that a script catches, of writes to tensors and to files, on any release.

Tracing slows Python down, so it begins only once a file of the user's could catch something.
"""

import re
import sys
import threading
from pathlib import Path
from types import FrameType
from typing import Any

from ..channel import REFUSED_FILE
from .errors import Errors, is_about_a_write
from .sites import USER, frames, owner, whole_site

# A future catches too. The errors that a handler names here are never refusals.
MAY_CATCH = re.compile(
    rb"\bsuppress\(|\.submit\(|_async\(|(^|\r)[ \t]*except\b"
    rb"(?!\s+(Import|ModuleNotFound|Key|Value|FileNotFound)Error)"
    rb"(?!\s+(KeyboardInterrupt|StopIteration))",
    re.MULTILINE,
)


class Catching:
    def __init__(self, errors: Errors, files_too: bool) -> None:
        self._errors, self._files_too = errors, files_too

    def loading(self, file: str) -> None:
        if sys.gettrace() or owner(file) != USER or not MAY_CATCH.search(Path(file).read_bytes()):
            return
        for frame in frames(sys._getframe()):
            frame.f_trace = self._trace(frame, "call", None)
        sys.settrace(self._trace)
        threading.settrace(self._trace)

    def _trace(self, frame: FrameType, event: str, raised: Any) -> Any:
        if event == "call":
            if owner(frame.f_code.co_filename) != USER:
                return None
            if hasattr(frame, "f_trace_lines"):
                frame.f_trace_lines = False
        elif event == "exception" and self._is_refusal(raised[1]):
            self._errors.raised(raised[1], whole_site(frame))
        return self._trace

    def _is_refusal(self, error: BaseException) -> bool:
        may_be_of_a_file = self._files_too and isinstance(error, (OSError, RuntimeError))
        return is_about_a_write(error) or bool(may_be_of_a_file and REFUSED_FILE.search(str(error)))
