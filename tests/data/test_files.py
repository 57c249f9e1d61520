import gzip

import numpy as np
import pytest

from fedsweep import InputError
from fedsweep.data.dataset import from_arrays
from fedsweep.data.files import load_path
from tests.support import images

ARRAYS = images(train=30, test=10)
CLEAN = from_arrays(**ARRAYS)
IDX = {
    "train-images-idx3-ubyte": ARRAYS["x_train"][..., 0],
    "train-labels-idx1-ubyte": ARRAYS["y_train"],
    "t10k-images-idx3-ubyte": ARRAYS["x_test"][..., 0],
    "t10k-labels-idx1-ubyte": ARRAYS["y_test"],
}


def idx_bytes(array):
    shape = b"".join(side.to_bytes(4, "big") for side in array.shape)
    return bytes([0, 0, 8, array.ndim]) + shape + array.astype(np.uint8).tobytes()


def test_images_are_channels_first():
    assert CLEAN.shape == (1, 28, 28)
    assert CLEAN.x_train[3, 0, 5, 7] == ARRAYS["x_train"][3, 5, 7, 0]


@pytest.mark.parametrize(
    ("x", "y"),
    [
        (lambda x: x[..., 0], lambda y: y),
        (lambda x: x.transpose(0, 3, 1, 2), lambda y: y[:, None]),
        (lambda x: x.astype(np.int64), lambda y: y.astype(float)),
        (np.asfortranarray, lambda y: y + 1),
        (lambda x: x, lambda y: np.array(list("abcd"))[y]),
    ],
)
def test_every_way_of_saving_the_same_data_has_one_fingerprint(tmp_path, x, y):
    saved = {key: (x if key[0] == "x" else y)(array) for key, array in ARRAYS.items()}
    np.savez_compressed(tmp_path / "d.npz", **saved)
    assert load_path(tmp_path / "d.npz").fingerprint() == CLEAN.fingerprint()


def test_one_pixel_changes_the_fingerprint():
    changed = ARRAYS["x_test"].copy()
    changed[0, 0, 0, 0] ^= 1
    assert from_arrays(**ARRAYS | {"x_test": changed}).fingerprint() != CLEAN.fingerprint()


@pytest.mark.parametrize("zipped", [False, True])
def test_idx_folder(tmp_path, zipped):
    for name, array in IDX.items():
        content = gzip.compress(idx_bytes(array)) if zipped else idx_bytes(array)
        (tmp_path / (name + ".gz" * zipped)).write_bytes(content)
    assert load_path(tmp_path).fingerprint() == CLEAN.fingerprint()


def test_truncated_idx_file_is_named(tmp_path):
    for name, array in IDX.items():
        (tmp_path / name).write_bytes(idx_bytes(array)[: -5 if "t10k-images" in name else None])
    with pytest.raises(InputError, match="t10k-images-idx3-ubyte is not a whole IDX file"):
        load_path(tmp_path)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"y_test": None}, "lacks y_test"),
        ({"y_train": np.arange(7)}, "one label for each"),
        ({"y_train": np.eye(4)[ARRAYS["y_train"]]}, "not one-hot"),
        ({"y_train": np.zeros(30)}, "only one class"),
        ({"y_train": np.linspace(0, 1, 30)}, "fractions"),
        ({"x_test": ARRAYS["x_test"][:, :20]}, "shape"),
        ({"x_train": np.full((30, 28, 28), np.nan)}, "NaN"),
        ({"x_train": np.array([{"a": 1}] * 30)}, "pickle"),
    ],
)
def test_malformed_npz(tmp_path, change, cause):
    np.savez(tmp_path / "d.npz", **{k: v for k, v in (ARRAYS | change).items() if v is not None})
    with pytest.raises(InputError, match=cause):
        load_path(tmp_path / "d.npz")


def test_missing_and_foreign_files(tmp_path):
    with pytest.raises(InputError, match="does not exist"):
        load_path(tmp_path / "none.npz")
    (tmp_path / "text.npz").write_text("hello")
    with pytest.raises(InputError, match="npz"):
        load_path(tmp_path / "text.npz")


def test_validation_rows_come_from_the_training_set_only():
    held = CLEAN.held_out(0.2)
    rows = sorted(x.tobytes() for x in [*held.x_train, *held.x_test])
    assert len(held.y_test) == 6
    assert rows == sorted(x.tobytes() for x in CLEAN.x_train)


@pytest.mark.parametrize(("name", "classes"), [("mnist", 10), ("cifar10", 10), ("cifar100", 100)])
def test_real_samples(shared, name, classes):
    dataset = load_path(shared / "data" / "vision" / f"{name}.npz")
    assert dataset.classes == classes
    assert dataset.shape == ((1, 28, 28) if name == "mnist" else (3, 32, 32))


def test_medmnists_key_names(tmp_path):
    arrays = {f"{part}_images": ARRAYS[f"x_{part}"] for part in ("train", "test")}
    arrays |= {f"{part}_labels": ARRAYS[f"y_{part}"][:, None] for part in ("train", "test")}
    np.savez(tmp_path / "d.npz", val_images=arrays["test_images"][::-1], **arrays)
    assert load_path(tmp_path / "d.npz").fingerprint() == CLEAN.fingerprint()
    del arrays["test_labels"]
    np.savez(tmp_path / "d.npz", **arrays)
    with pytest.raises(InputError, match="lacks test_labels"):
        load_path(tmp_path / "d.npz")
