"""Whether the CUDA kernels may take work on a kind of card, decided once and kept.

The trial has a process of its own, because a faulty kernel can hang a process or leave it unable to
use the card.
"""

import json
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from fedsweep.cache import cached, source_digest
from fedsweep.folders import kernel_folder
from fedsweep.seeds import digest
from fedsweep.training.backends.cuda.trial import Trial, Verdict

TIME_LIMIT = 600
"""Seconds after which a trial counts as hung. That includes compiling, and waiting for the card."""


class _Undecided(Exception):
    """A verdict that says more about the moment than about the kernels, and is not kept."""


def verdict_on(trial: Trial) -> Verdict:
    """The kept verdict. One process runs a missing trial, while any others wait for it."""
    software = source_digest(), torch.__version__, trial.card.software()
    model = type(trial.network).__name__, trial.network.shape
    key = digest(software, model, repr({**vars(trial), "network": None}))
    try:
        content = cached(kernel_folder() / f"cuda.{key[:32]}.verdict", lambda: _decide(trial))
    except _Undecided as undecided:
        return undecided.args[0]
    return Verdict(*json.loads(content))


def _decide(trial: Trial) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        answer = Path(folder, "verdict.json")
        result = subprocess.run(
            [sys.executable, "-m", Trial.__module__, answer, str(TIME_LIMIT)],
            input=pickle.dumps(trial),
            capture_output=True,
            # A user's model is importable only by this process's path.
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        )
        if not result.returncode:
            verdict = Verdict(*json.loads(answer.read_bytes()))
        elif result.returncode == -signal.SIGALRM:
            verdict = Verdict("hung", f"their trial did not end within {TIME_LIMIT} s")
        else:
            printed = result.stderr.decode(errors="replace")
            print(printed, file=sys.stderr)  # A shard's output goes to the sweep's logs.
            verdict = Verdict("crashed", f"their trial ended with status {result.returncode}")
    if verdict.outcome == "out of memory":
        raise _Undecided(verdict)
    return json.dumps(verdict).encode()
