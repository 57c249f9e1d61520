"""Read a user's examples from an .npz file, a folder of IDX files, or a folder of image files."""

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
from typing import IO, NamedTuple

import numpy as np
from numpy.lib import format as npy

from fedsweep.data.dataset import Dataset, are_integer_rows, as_examples, as_labels, from_arrays
from fedsweep.data.folders import read_images, read_images_with_test_set
from fedsweep.errors import InputError, join_at_most
from fedsweep.limits import check_expansion, most_expanded, too_expanded

_CHUNK_BYTES = 2**24

# These are the names that the arrays of an .npz file may have.
_PLAIN_KEYS = ("x", "y")
_TRAIN_KEYS = ("x_train", "y_train")
_TEST_KEYS = ("x_test", "y_test")
_TRAIN_AND_TEST_KEYS = _TRAIN_KEYS + _TEST_KEYS
_MEDMNIST_KEYS = ("train_images", "train_labels", "test_images", "test_labels")

_IDX_NAME_PATTERNS = ("train-images", "train-labels", "(t10k|test)-images", "(t10k|test)-labels")
_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
"""The NumPy type that each value of an IDX file's third byte stands for."""


class UnknownFormat(InputError):
    """Raised for a data file that is neither a folder nor an .npz file."""


class Examples(NamedTuple):
    """The training examples, or the test examples, that were read from one client's file.

    Attributes:
        path: The file or folder that they were read from.
        x: The examples, (N, channels, height, width) or (N, features).
        y: Their labels as the file gives them, (N,).
        sites: The name of each example's client, where one file holds several clients.
        integers: Whether the examples were given as rows of integers, such as token ids.
    """

    path: Path
    x: np.ndarray
    y: np.ndarray
    sites: np.ndarray | None = None
    integers: bool = False


def load_path(path: Path, image_size: int | None = None, regression: bool = False) -> Dataset:
    """Return the dataset in an .npz file, a folder of IDX files or a folder of image files.

    ``image_size`` crops and scales image files to squares with a side of so many pixels.
    """
    with _reading(path, image_size) as is_image_folder:
        if is_image_folder:
            if regression:
                raise InputError("its folders name classes, but the metrics are for regression")
            arrays = read_images_with_test_set(path, image_size)
        elif path.is_dir():
            arrays = _read_idx_folder(path)
        else:
            arrays = _read_npz(path, _TRAIN_AND_TEST_KEYS, _MEDMNIST_KEYS)
        return from_arrays(*arrays, regression=regression)


def read_examples(path: Path, image_size: int | None, by: str | None = None) -> list[Examples]:
    """Return a list of the examples in a client's file or folder, and then any test examples.

    Args:
        path: An .npz file, a folder of IDX files or a folder of image files.
        image_size: The side in pixels of the squares that image files are cropped and scaled to.
        by: The name of an array in the .npz file that says which client each example is from.
    """
    with _reading(path, image_size) as is_image_folder:
        if by and path.is_dir():
            raise InputError("a folder holds one client; give each client a folder of its own")
        sites = None
        if is_image_folder:
            arrays = read_images(path, image_size)
        elif path.is_dir():
            arrays = _read_idx_folder(path)
        else:
            arrays = _read_npz(
                path, _PLAIN_KEYS, _TRAIN_KEYS, _TEST_KEYS, _TRAIN_AND_TEST_KEYS, _MEDMNIST_KEYS
            )
            if by:
                (client_names,) = _read_npz(path, (by.lower(),))
                sites = as_labels(client_names, arrays[0], by)
        return [
            Examples(
                path=path,
                x=as_examples(x, "x"),
                y=as_labels(y, x, "train"),
                sites=sites,
                integers=are_integer_rows(x),
            )
            for x, y in zip(arrays[::2], arrays[1::2], strict=True)
        ]


@contextlib.contextmanager
def _reading(path: Path, image_size: int | None) -> Iterator[bool]:
    """Check a data path's format, and yield whether it is a folder of image files.

    An error in reading, within the ``with`` block, becomes an InputError that names the path.
    """
    if not path.exists():
        raise InputError(f"the data file {path} does not exist")
    if not path.is_dir() and path.suffix.lower() != ".npz" and not zipfile.is_zipfile(path):
        raise UnknownFormat(
            f"{path} is in no format that fedsweep reads, which are: .npz files, folders of IDX "
            "files, and folders of images with a folder for each class"
        )
    try:
        is_image_folder = path.is_dir() and not any(path.glob("*-images?idx*"))
        if image_size and not is_image_folder:
            raise InputError("image_size applies only to a folder of image files")
        yield is_image_folder
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"cannot use {path}: {error}") from error


def _read_npz(path: Path, *layouts: tuple[str, ...]) -> list[np.ndarray]:
    """Return the arrays of an .npz file, in the order of one of several tuples of their names.

    The tuple that is used is the first of which the file has the most names, ignoring case. The
    file is refused if it lacks any name in that tuple.
    """
    if not zipfile.is_zipfile(path):
        raise InputError(f"it is not a whole .npz file; save {', '.join(layouts[0])} with np.savez")
    with np.load(path, allow_pickle=False) as archive:
        stored_names = {name.lower(): name for name in archive.files}
        keys = max(layouts, key=lambda layout: len(stored_names.keys() & layout))
        missing = [key for key in keys if key not in stored_names]
        if missing:
            raise InputError(
                f"it lacks {', '.join(missing)}; it has {join_at_most(archive.files, 20)}"
            )
        names = [stored_names[key] for key in keys]
        _check_array_sizes(archive.zip, names, path.stat().st_size)
        return [archive[name] for name in names]


def _check_array_sizes(archive: zipfile.ZipFile, names: list[str], file_bytes: int) -> None:
    """Refuse the named arrays of an .npz file if they are cut short or would expand too far.

    Only their headers are read, because NumPy would allocate whatever a header claims.
    """
    members = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}
    total_bytes = 0
    for name in names:
        with archive.open(members[name]) as file:
            shape, dtype = _read_npy_header(file)
        claimed_bytes = math.prod(shape) * max(1, dtype.itemsize)
        if claimed_bytes > members[name].file_size and not dtype.hasobject:
            raise InputError(f"it is damaged: {name} has shape {shape}, and too few bytes for that")
        total_bytes += claimed_bytes
    check_expansion(total_bytes, file_bytes, "save it uncompressed, with np.savez")


def _read_npy_header(file: IO[bytes]) -> tuple[tuple[int, ...], np.dtype]:
    """Return the shape and the dtype that the header of an open .npy file declares."""
    if npy.read_magic(file) == (1, 0):
        shape, _, dtype = npy.read_array_header_1_0(file)
    else:
        shape, _, dtype = npy.read_array_header_2_0(file)
    return shape, dtype


def _read_idx_folder(folder: Path) -> list[np.ndarray]:
    """Return x_train, y_train, x_test and y_test from four IDX files that are named as MNIST's."""
    files = sorted(
        file for file in folder.iterdir() if file.is_file() and not file.name.startswith(".")
    )
    arrays = []
    for pattern in _IDX_NAME_PATTERNS:
        matches = [file for file in files if re.search(rf"{pattern}.idx\d.\w+(\.gz)?$", file.name)]
        # A file and its gzipped copy count as one.
        if len({file.name.removesuffix(".gz") for file in matches}) != 1:
            raise InputError(
                f"it must hold one IDX file named like {pattern}-idx*-ubyte, gzipped or not, "
                f"but holds {len(matches)}"
            )
        arrays.append(_read_idx(matches[0]))
    return arrays


def _read_idx(file: Path) -> np.ndarray:
    """Return the array in an IDX file, which is MNIST's format. The file may be gzipped."""
    try:
        content = _read_within_limit(file)
        # The header is two zero bytes, a byte for the type, a byte for the number of dimensions,
        # and then four bytes for the length of each dimension.
        if len(content) < 4 or content[:2] != b"\0\0" or content[2] not in _IDX_TYPES:
            raise ValueError("it does not start as one")
        dtype = _IDX_TYPES[content[2]]
        dimensions = content[3]
        shape = np.frombuffer(content, ">u4", count=dimensions, offset=4)
        return np.frombuffer(content, dtype, offset=4 + 4 * dimensions).reshape(shape)
    except InputError:
        raise
    except (OSError, ValueError, EOFError, zlib.error) as error:
        raise InputError(f"{file.name} is not a whole IDX file: {error}") from error


def _read_within_limit(file: Path) -> bytes:
    """Return a file's content, unpacked if it is gzipped. Refuse one that expands too far."""
    file_bytes = file.stat().st_size
    limit = most_expanded(file_bytes)
    with gzip.open(file) if file.suffix == ".gz" else file.open("rb") as stream:
        chunks = iter(partial(stream.read, _CHUNK_BYTES), b"")
        content = b"".join(islice(chunks, limit // _CHUNK_BYTES + 1))
    if len(content) > limit:
        raise too_expanded(file_bytes, f"unpack {file.name}")
    return content
