"""`python -m fastrnn` checks this build, and `python -m fastrnn run` speeds up a program."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path
from typing import NoReturn

USAGE = """\
usage: python -m fastrnn                       describe this build, and check its kernels
       python -m fastrnn run SCRIPT [ARGS]     run a program with its RNNs on fastrnn
       python -m fastrnn run -m MODULE [ARGS]"""


def run(program: list[str]) -> NoReturn:
    """Become the program's own interpreter. It and its children find _startup/ on their path."""
    paths = [str(Path(__file__).with_name("_startup")), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    os.environ.pop("FASTRNN_RUN_PID", None)  # the first interpreter sets it
    # Options such as -u stay. The -m that named us may have been joined to them.
    options = [
        re.sub(r"^(-[a-zA-Z]*)m$", r"\1", word) for word in sys.orig_argv[1 : -len(sys.argv)]
    ]
    command = [sys.executable, *(word for word in options if word != "-"), *program]
    if sys.platform == "win32":  # its exec neither waits nor quotes
        signal.signal(signal.SIGINT, lambda *_: None)  # the console tells the program too
        sys.exit(subprocess.call(command))
    os.execv(sys.executable, command)


def main(arguments: list[str]) -> int:
    """Returns the exit status."""
    match arguments:
        case []:
            from . import _self_check

            return _self_check.main()
        case ["-h" | "--help"] | ["run", "-h" | "--help"]:
            print(USAGE)
            return 0
        case ["run", *program] if program and program != ["-m"]:
            run(program)
    print(USAGE, file=sys.stderr)
    return 2


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
