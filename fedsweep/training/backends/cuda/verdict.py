"""Decide once whether the CUDA kernels may be used on a kind of GPU, and cache that verdict.

The kernels are tested in a process of their own, because a faulty kernel can hang a process or
leave it unable to use the GPU.
"""

import json
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import torch

from fedsweep.cache import cached, source_digest
from fedsweep.folders import kernel_folder
from fedsweep.seeds import digest
from fedsweep.training.backends.cuda.trial import Trial, Verdict

TIME_LIMIT = 600
"""The seconds after which a trial counts as hung, including compiling and waiting for the GPU."""
_TEMPORARY = ("busy", "interrupted")
"""The outcomes that say nothing about the kernels, and so are never cached."""
_DOUBTFUL = ("crashed", "hung")
"""The outcomes that are cached only if they come twice in a row."""
_KILLING_SIGNALS = ("SIGKILL", "SIGTERM", "SIGINT", "SIGHUP")
_settled: dict[str, Verdict] = {}
"""The verdicts that this process keeps, by the trial's key without its workload."""


class _TemporaryVerdict(Exception):
    """Carries a verdict past the cache, when it might not repeat."""


def settle(trial: Trial) -> None:
    """Get a trial's verdict now, and keep it for every workload that this process may bring.

    Call this before the process makes a CUDA context. After that, the trial's process could get no
    context on a card in EXCLUSIVE_PROCESS mode, and might find no memory for one on a full card.
    """
    _settled[_key(replace(trial, workload=None))] = verdict_on(trial)


def verdict_on(trial: Trial) -> Verdict:
    """Return the outcome of a test of the CUDA kernels against plain PyTorch, and its explanation.

    ``trial`` describes the model and the GPU to test. The test runs only if its result is not
    cached on disk. Of several processes that ask at once, one runs it while the others wait.
    """
    if settled := _settled.get(_key(replace(trial, workload=None))):
        return settled
    cache_file = kernel_folder() / f"cuda.{_key(trial)[:32]}.verdict"
    try:
        content = cached(cache_file, lambda: _verdict_to_cache(trial))
    except _TemporaryVerdict as temporary:
        return temporary.args[0]
    return Verdict(*json.loads(content))


def _key(trial: Trial) -> str:
    """Return a hash of everything that a trial's verdict depends on."""
    software = source_digest(), torch.__version__, trial.card.software()
    model = type(trial.network).__name__, trial.network.shape
    return digest(software, model, repr({**vars(trial), "network": None}))


def _verdict_to_cache(trial: Trial) -> bytes:
    """Run a trial, again if it gave no clear answer, and return [outcome, explanation] as JSON.

    A verdict that might not repeat is raised in a ``_TemporaryVerdict`` instead.
    """
    verdict = first = _run_in_subprocess(trial)
    if first.outcome in _TEMPORARY + _DOUBTFUL:
        verdict = _run_in_subprocess(trial)
    is_unconfirmed = verdict.outcome in _DOUBTFUL and verdict.outcome != first.outcome
    if is_unconfirmed or verdict.outcome in _TEMPORARY:
        raise _TemporaryVerdict(verdict)
    return json.dumps(verdict).encode()


def _run_in_subprocess(trial: Trial) -> Verdict:
    """Test the CUDA kernels against PyTorch in a new process; return (outcome, explanation).

    ``trial`` describes the model and the GPU to test. The outcome is a word such as ``passed``,
    ``wrong`` or ``slower``. If the process hangs or crashes, it is ``hung`` or ``crashed``, and if
    it is killed, ``interrupted``. Nothing is raised.
    """
    with tempfile.TemporaryDirectory() as folder:
        verdict_path = Path(folder, "verdict.json")
        result = subprocess.run(
            [sys.executable, "-m", Trial.__module__, verdict_path, str(TIME_LIMIT)],
            input=pickle.dumps(trial),
            capture_output=True,
            # A user's model can be imported only through this process's path.
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        )
        if result.returncode == 0:
            return Verdict(*json.loads(verdict_path.read_bytes()))
    if result.returncode == -signal.SIGALRM:
        return Verdict("hung", f"their trial did not end within {TIME_LIMIT} s")
    for name in _KILLING_SIGNALS:
        if result.returncode == -getattr(signal, name):
            return Verdict("interrupted", f"their trial was killed by {name}")
    # What a worker prints goes to the sweep's logs.
    print(result.stderr.decode(errors="replace"), file=sys.stderr)
    return Verdict("crashed", f"their trial ended with status {result.returncode}")
