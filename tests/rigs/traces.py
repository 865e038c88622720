"""Finds the processes and temporary files that a command leaves behind."""

import psutil
from support import eventually


class Traces:
    def __init__(self, folder):
        folder.mkdir()
        self.folder = folder
        self.variables = {"TMPDIR": str(folder), "TRACED_BY": str(folder)}

    def processes(self):
        return [
            process
            for process in psutil.process_iter(["environ", "cmdline"])
            if (process.info["environ"] or {}).get("TRACED_BY") == str(self.folder)
        ]

    def workers(self):
        return [p for p in self.processes() if "start.py" in " ".join(p.info["cmdline"] or [])]

    def assert_none(self):
        assert eventually(lambda: not self.processes()), [p.cmdline() for p in self.processes()]
        assert list(self.folder.iterdir()) == []
