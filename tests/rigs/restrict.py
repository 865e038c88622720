"""`python restrict.py CALLS COMMAND...`: has the kernel deny some calls, as Docker does."""

import ctypes
import os
import struct
import sys

UNSHARE = {"x86_64": 272, "aarch64": 97}[os.uname().machine]
CALLS = {"unshare": UNSHARE, "landlock": 444, "move_mount": 429}

program = [(0x20, 0, 0, 0)]  # load the call's number
for name in sys.argv[1].split(","):
    program += [(0x15, 0, 1, CALLS[name]), (0x06, 0, 0, 0x50001)]  # if it is this one, EPERM
program.append((0x06, 0, 0, 0x7FFF0000))  # allow
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *line) for line in program))
libc = ctypes.CDLL(None)
assert libc.prctl(38, 1, 0, 0, 0) == 0
assert libc.prctl(22, 2, struct.pack("HP", len(program), ctypes.addressof(code)), 0, 0) == 0
os.execvp(sys.argv[2], sys.argv[2:])
