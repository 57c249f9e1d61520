"""Run the command line as ``python -m fedsweep``."""

import sys
from pathlib import Path

# `python -m` imports from the current folder first, and that may be a sweep from someone else.
if Path("sweep.json").exists() and not sys.flags.safe_path:
    del sys.path[0]

from fedsweep.cli import main

main()
