"""Time one function of the Python API, and write the seconds to call-time.txt.

    timed_call.py FUNCTION ARGUMENT...        calls petgan.FUNCTION on the arguments
    timed_call.py FUNCTION petgan WORD...     runs the command, which calls petgan.FUNCTION

The time includes the libraries that a first call imports.
"""

import sys
import time
from pathlib import Path

import petgan
from petgan.cli import startup

name, *words = sys.argv[1:]
is_command = words[:1] == ["petgan"]
if is_command:
    startup.prepare(words[1:])
function = getattr(petgan, name)


def timed(*arguments, **keywords):
    start = time.perf_counter()
    result = function(*arguments, **keywords)
    Path("call-time.txt").write_text(f"{time.perf_counter() - start:.2f}", encoding="utf-8")
    return result


if is_command:
    from petgan.cli.main import main

    setattr(sys.modules[function.__module__], name, timed)
    sys.argv = words
    main()
else:
    timed(*words)
