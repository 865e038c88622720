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

    def running(self, script):
        return [p for p in self.processes() if script in " ".join(p.info["cmdline"] or [])]

    def workers(self):
        return self.running("start.py")

    def assert_none(self):
        assert eventually(lambda: not self.processes()), [p.cmdline() for p in self.processes()]
        assert list(self.folder.iterdir()) == []
