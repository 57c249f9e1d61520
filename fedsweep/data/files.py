"""A user's images: an .npz file, a folder of IDX files, or a folder of class folders."""

import gzip
import re
import zipfile
import zlib
from pathlib import Path

import numpy as np

from fedsweep.data.dataset import Dataset, from_arrays
from fedsweep.data.folders import read_folder
from fedsweep.errors import InputError

_NPZ_KEYS = ("x_train", "y_train", "x_test", "y_test")
_MEDMNIST_KEYS = ("train_images", "train_labels", "test_images", "test_labels")
_IDX_NAMES = ("train-images", "train-labels", "(t10k|test)-images", "(t10k|test)-labels")
_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


class UnknownFormat(InputError):
    pass


def load_path(path: Path, image_size: int | None = None, amounts: bool = False) -> Dataset:
    if not path.exists():
        raise InputError(f"the data file {path} does not exist")
    if not path.is_dir() and path.suffix.lower() != ".npz" and not zipfile.is_zipfile(path):
        raise UnknownFormat(
            f"{path} is in no format that fedsweep reads, which are: .npz files, folders of IDX "
            "files, and folders of images with a folder for each class"
        )
    try:
        if path.is_dir() and not any(path.glob("*-images?idx*")):
            if amounts:
                raise InputError("its folders name classes, but the metrics score amounts")
            x_train, y_train, x_test, y_test = read_folder(path, image_size)
        elif image_size:
            raise InputError("image_size applies only to a folder of image files")
        else:
            x_train, y_train, x_test, y_test = _idx_folder(path) if path.is_dir() else _npz(path)
        return from_arrays(x_train, y_train, x_test, y_test, amounts=amounts)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"cannot use {path}: {error}") from error


def _npz(path: Path) -> list[np.ndarray]:
    if not zipfile.is_zipfile(path):
        raise InputError(f"it is not a whole .npz file; save {', '.join(_NPZ_KEYS)} with np.savez")
    with np.load(path, allow_pickle=False) as archive:
        names = {name.lower(): name for name in archive.files}
        keys = max(_NPZ_KEYS, _MEDMNIST_KEYS, key=lambda keys: len(names.keys() & keys))
        if missing := [key for key in keys if key not in names]:
            raise InputError(f"it lacks {', '.join(missing)}; it has {', '.join(archive.files)}")
        return [archive[names[key]] for key in keys]


def _idx_folder(folder: Path) -> list[np.ndarray]:
    files = sorted(f for f in folder.iterdir() if f.is_file() and not f.name.startswith("."))
    arrays = []
    for name in _IDX_NAMES:
        found = [file for file in files if re.search(rf"{name}.idx\d.\w+(\.gz)?$", file.name)]
        if len({file.name.removesuffix(".gz") for file in found}) != 1:
            raise InputError(
                f"it must hold one IDX file named like {name}-idx*-ubyte, gzipped or not, "
                f"but holds {len(found)}"
            )
        arrays.append(_idx(found[0]))
    return arrays


def _idx(file: Path) -> np.ndarray:
    try:
        raw = gzip.decompress(file.read_bytes()) if file.suffix == ".gz" else file.read_bytes()
        if len(raw) < 4 or raw[:2] != b"\0\0" or raw[2] not in _IDX_TYPES:
            raise ValueError("it does not start as one")
        shape = np.frombuffer(raw, ">u4", count=raw[3], offset=4)
        return np.frombuffer(raw, _IDX_TYPES[raw[2]], offset=4 + 4 * raw[3]).reshape(shape)
    except (OSError, ValueError, EOFError, zlib.error) as error:
        raise InputError(f"{file.name} is not a whole IDX file: {error}") from error
