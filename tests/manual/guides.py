"""Follows a guide of the manual as a reader would, and compares what it prints."""

import os
import re
import shlex
import subprocess
import sys

from tests.support import ROOT

GUIDES = ROOT / "docs" / "guides"
PROGRAMS = {"fedsweep": ["-m", "fedsweep"], "python": []}
NUMBER = r"\d(?:[\d,.]*\d)?"


def follow(guide, folder, env=os.environ):
    """Save the guide's files in ``folder``, run its commands there, and return their outputs.

    A code block whose first line is ``# name.ext`` is a file. A ``console`` block has commands
    after ``$``, each followed by what it prints.
    """
    printed = {}
    env = dict(env) | {"XDG_STATE_HOME": str(folder / "state")}
    text = (GUIDES / f"{guide}.md").read_text()
    for language, block in re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL):
        if name := re.match(r"# (\w+\.\w+)\n", block):
            (folder / name[1]).write_text(block)
        elif language == "console":
            for step in re.split(r"(?m)^\$ ", block.replace("\\\n", ""))[1:]:
                command, _, shown = step.partition("\n")
                printed[command] = run(command, folder, env)
                assert_shows(printed[command], shown)
    assert printed
    return printed


def run(command, folder, env):
    program, *arguments = shlex.split(command)
    done = subprocess.run(
        [sys.executable, *PROGRAMS[program], *arguments],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=900,
        cwd=folder,
        env=env,
    )
    assert done.returncode == 0, f"{command}\n{done.stdout}"
    return done.stdout


def assert_shows(printed, shown):
    """Each passage between "…" must be printed, in that order. Numbers and spacing may differ."""
    rest = without_numbers(printed)
    for passage in filter(None, map(without_numbers, shown.split("…"))):
        _, found, rest = rest.partition(passage)
        assert found, f"The guide shows:\n{passage}\n\nThe command printed:\n{printed}"


def without_numbers(text):
    return " ".join(re.sub(NUMBER, "#", text).split())
