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
from pathlib import Path

import torch

from fedsweep.cache import cached, source_digest
from fedsweep.folders import kernel_folder
from fedsweep.seeds import digest
from fedsweep.training.backends.cuda.trial import Trial, Verdict

TIME_LIMIT = 600
"""The seconds after which a trial counts as hung, including compiling and waiting for the GPU."""


class _TemporaryVerdict(Exception):
    """Carries a verdict past the cache, when it reflects the GPU's load and not the kernels."""


def verdict_on(trial: Trial) -> Verdict:
    """Return (outcome, explanation) for a test of the CUDA kernels against plain PyTorch.

    ``trial`` describes the model and the GPU to test. The outcome is ``passed``, ``unsupported``,
    ``wrong``, ``slower``, ``crashed``, ``hung`` or ``out of memory``. The test runs only if its
    result is not cached on disk. Of several processes that ask at once, one runs it while the
    others wait.
    """
    software = source_digest(), torch.__version__, trial.card.software()
    model = type(trial.network).__name__, trial.network.shape
    key = digest(software, model, repr({**vars(trial), "network": None}))
    cache_file = kernel_folder() / f"cuda.{key[:32]}.verdict"
    try:
        content = cached(cache_file, lambda: _verdict_to_cache(trial))
    except _TemporaryVerdict as temporary:
        return temporary.args[0]
    return Verdict(*json.loads(content))


def _verdict_to_cache(trial: Trial) -> bytes:
    """Test the CUDA kernels against PyTorch, and return [outcome, explanation] as JSON.

    ``trial`` describes the model and the GPU to test. If the GPU was out of memory, the result is
    raised in a ``_TemporaryVerdict`` instead, so that the caller does not cache it.
    """
    verdict = _run_in_subprocess(trial)
    if verdict.outcome == "out of memory":
        raise _TemporaryVerdict(verdict)
    return json.dumps(verdict).encode()


def _run_in_subprocess(trial: Trial) -> Verdict:
    """Test the CUDA kernels against PyTorch in a new process; return (outcome, explanation).

    ``trial`` describes the model and the GPU to test. The outcome is a word such as ``passed``,
    ``wrong`` or ``slower``. If the process hangs or crashes, it is ``hung`` or ``crashed``, and
    nothing is raised.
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
    # What a worker prints goes to the sweep's logs.
    print(result.stderr.decode(errors="replace"), file=sys.stderr)
    return Verdict("crashed", f"their trial ended with status {result.returncode}")
