import functools
import gzip
import hashlib
import http.server
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from torchvision.datasets import MNIST

from fedsweep import InputError
from fedsweep.data.builtin import BUILTINS, load_builtin
from tests.data.test_files import CLEAN, IDX, idx_bytes
from tests.support import free_port


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FEDSWEEP_DATA", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")


def test_digits_is_as_planning_expects():
    digits, known = load_builtin("digits"), BUILTINS["digits"]
    assert digits.shape == known.shape
    assert (len(digits.y_train), len(digits.y_test)) == (known.train_size, known.test_size)


def test_digits_are_scikit_learns():
    from sklearn.datasets import load_digits

    ours, theirs = load_builtin("digits"), load_digits()
    assert np.array_equal(ours.x_test[:, 0], theirs.images[::5] / 16)
    assert np.array_equal(ours.y_train, np.delete(theirs.target, slice(None, None, 5)))


def test_tasks_that_start_together_download_once(tmp_path, monkeypatch):
    resources, requests = [], []
    for name, array in IDX.items():
        content = gzip.compress(idx_bytes(array))
        (tmp_path / f"{name}.gz").write_bytes(content)
        resources.append((f"{name}.gz", hashlib.md5(content).hexdigest()))

    class Mirror(http.server.SimpleHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            super().do_GET()

    access, all_asked = os.access, threading.Barrier(4)

    def slow_access(path, mode):
        answer = access(path, mode)
        if threading.current_thread() is not threading.main_thread():
            time.sleep(0.01 * all_asked.wait())  # Meanwhile, the first task goes on.
        return answer

    monkeypatch.setattr(os, "access", slow_access)
    handler = functools.partial(Mirror, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setattr(MNIST, "mirrors", [f"http://127.0.0.1:{server.server_port}/"])
        monkeypatch.setattr(MNIST, "resources", resources)
        with ThreadPoolExecutor(4) as pool:
            loaded = list(pool.map(load_builtin, ["mnist"] * 4))
        together = len(requests)
        monkeypatch.setenv("FEDSWEEP_DATA", str(tmp_path / "another"))
        load_builtin("mnist")
        server.shutdown()
    assert {dataset.fingerprint() for dataset in loaded} == {CLEAN.fingerprint()}
    assert together == len(requests) - together > 0

    images = tmp_path / "another" / "MNIST" / "raw" / "train-images-idx3-ubyte"
    images.write_bytes(images.read_bytes()[:-50] + bytes(50))
    with pytest.raises(InputError, match=r"no longer match mnist\.sha256"):
        load_builtin("mnist")


def test_without_a_network_the_message_says_where_the_files_go(tmp_path, monkeypatch):
    monkeypatch.setattr(MNIST, "mirrors", [f"http://127.0.0.1:{free_port()}/"])
    with pytest.raises(InputError) as error:
        load_builtin("mnist")
    assert "train-images-idx3-ubyte.gz" in str(error.value)
    assert str(tmp_path / "cache" / "MNIST" / "raw") in str(error.value)
