"""A user's images: an .npz file, a folder of IDX files, or a folder of class folders."""

import contextlib
import gzip
import math
import re
import zipfile
import zlib
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.lib import format as npy

from fedsweep.data.dataset import Dataset, are_integers, as_examples, as_labels, from_arrays
from fedsweep.data.folders import read_as_filed, read_folder
from fedsweep.errors import InputError, some
from fedsweep.limits import check_expansion, most_expanded, too_expanded

_PIECE = 2**24
_PLAIN_KEYS = ("x", "y")
_NPZ_KEYS = ("x_train", "y_train", "x_test", "y_test")
_MEDMNIST_KEYS = ("train_images", "train_labels", "test_images", "test_labels")
_IDX_NAMES = ("train-images", "train-labels", "(t10k|test)-images", "(t10k|test)-labels")
_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


class UnknownFormat(InputError):
    pass


class Examples(NamedTuple):
    """Some that one client holds. ``sites`` names a client for each, where a file has several."""

    path: Path
    x: np.ndarray
    y: np.ndarray
    sites: np.ndarray | None = None
    integers: bool = False


def load_path(path: Path, image_size: int | None = None, regression: bool = False) -> Dataset:
    with _reading(path, image_size) as images:
        if images and regression:
            raise InputError("its folders name classes, but the metrics score amounts")
        arrays = read_folder(path, image_size) if images else _whole(path)
        return from_arrays(*arrays, regression=regression)


def read_examples(path: Path, image_size: int | None, by: str | None = None) -> list[Examples]:
    """A client's examples, and then its test examples if it has any. ``by`` names an array."""
    with _reading(path, image_size) as images:
        if by and path.is_dir():
            raise InputError("a folder holds one client; give each client a folder of its own")
        sites = None
        if path.is_dir():
            arrays = read_as_filed(path, image_size) if images else _idx_folder(path)
        else:
            arrays = _npz(
                path, _PLAIN_KEYS, _NPZ_KEYS[:2], _NPZ_KEYS[2:], _NPZ_KEYS, _MEDMNIST_KEYS
            )
            sites = as_labels(_npz(path, (by.lower(),))[0], arrays[0], by) if by else None
        return [
            Examples(path, as_examples(x, "x"), as_labels(y, x, "train"), sites, are_integers(x))
            for x, y in zip(arrays[::2], arrays[1::2], strict=True)
        ]


@contextlib.contextmanager
def _reading(path: Path, image_size: int | None) -> Iterator[bool]:
    """Yields whether it is a folder of image files."""
    if not path.exists():
        raise InputError(f"the data file {path} does not exist")
    if not path.is_dir() and path.suffix.lower() != ".npz" and not zipfile.is_zipfile(path):
        raise UnknownFormat(
            f"{path} is in no format that fedsweep reads, which are: .npz files, folders of IDX "
            "files, and folders of images with a folder for each class"
        )
    try:
        images = path.is_dir() and not any(path.glob("*-images?idx*"))
        if image_size and not images:
            raise InputError("image_size applies only to a folder of image files")
        yield images
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"cannot use {path}: {error}") from error


def _whole(path: Path) -> list[np.ndarray]:
    return _idx_folder(path) if path.is_dir() else _npz(path, _NPZ_KEYS, _MEDMNIST_KEYS)


def _npz(path: Path, *layouts: tuple[str, ...]) -> list[np.ndarray]:
    """The arrays of the first layout that it has most of."""
    if not zipfile.is_zipfile(path):
        raise InputError(f"it is not a whole .npz file; save {', '.join(layouts[0])} with np.savez")
    with np.load(path, allow_pickle=False) as archive:
        names = {name.lower(): name for name in archive.files}
        keys = max(layouts, key=lambda keys: len(names.keys() & keys))
        if missing := [key for key in keys if key not in names]:
            raise InputError(f"it lacks {', '.join(missing)}; it has {some(archive.files, 20)}")
        _check_sizes(archive.zip, [names[key] for key in keys], path.stat().st_size)
        return [archive[names[key]] for key in keys]


def _check_sizes(archive: zipfile.ZipFile, names: list[str], size: int) -> None:
    """From the arrays' headers alone, since NumPy allocates whatever a header claims."""
    members, total = {each.filename.removesuffix(".npy"): each for each in archive.infolist()}, 0
    for name in names:
        with archive.open(members[name]) as file:
            first = npy.read_magic(file) == (1, 0)
            shape, _, dtype = (npy.read_array_header_1_0 if first else npy.read_array_header_2_0)(
                file
            )
        claimed = math.prod(shape) * max(1, dtype.itemsize)
        if claimed > members[name].file_size and not dtype.hasobject:
            raise InputError(f"it is damaged: {name} has shape {shape}, and too few bytes for that")
        total += claimed
    check_expansion(total, size, "save it uncompressed, with np.savez")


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
        size = file.stat().st_size
        with gzip.open(file) if file.suffix == ".gz" else file.open("rb") as stream:
            pieces = iter(partial(stream.read, _PIECE), b"")
            raw = b"".join(islice(pieces, most_expanded(size) // _PIECE + 1))
        if len(raw) > most_expanded(size):
            raise too_expanded(size, f"unpack {file.name}")
        if len(raw) < 4 or raw[:2] != b"\0\0" or raw[2] not in _IDX_TYPES:
            raise ValueError("it does not start as one")
        shape = np.frombuffer(raw, ">u4", count=raw[3], offset=4)
        return np.frombuffer(raw, _IDX_TYPES[raw[2]], offset=4 + 4 * raw[3]).reshape(shape)
    except InputError:
        raise
    except (OSError, ValueError, EOFError, zlib.error) as error:
        raise InputError(f"{file.name} is not a whole IDX file: {error}") from error
