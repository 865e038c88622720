"""Sees the refused writes that a script catches, on any release and with torch left as it is.

Tracing slows Python down, so it begins only once a file of the user's could catch something.
"""

import re
import sys
import threading
from pathlib import Path
from types import FrameType
from typing import Any

from .errors import Errors, is_about_a_write
from .sites import USER, frames, owner, whole_site

# The errors that a handler names here are never torch's.
MAY_CATCH = re.compile(
    rb"\bsuppress\(|^\s*except\b(?!\s+(Import|ModuleNotFound|Key|Value|OS|FileNotFound)Error"
    rb"|\s+(KeyboardInterrupt|StopIteration))",
    re.MULTILINE,
)


class Catching:
    def __init__(self, errors: Errors) -> None:
        self._errors = errors

    def loading(self, file: str) -> None:
        if sys.gettrace() or owner(file) != USER or not MAY_CATCH.search(Path(file).read_bytes()):
            return
        for frame in frames(sys._getframe()):
            frame.f_trace = self._called(frame, "call", None)
        sys.settrace(self._called)
        threading.settrace(self._called)

    def _called(self, frame: FrameType, event: str, _: Any) -> Any:
        if owner(frame.f_code.co_filename) != USER:
            return None
        if hasattr(frame, "f_trace_lines"):
            frame.f_trace_lines = False
        return self._happened

    def _happened(self, frame: FrameType, event: str, raised: Any) -> Any:
        if event == "exception" and is_about_a_write(raised[1]):
            self._errors.raised(raised[1], whole_site(frame))
        return self._happened
