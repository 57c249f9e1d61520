"""A user's images as files, in one sub-folder per class."""

import unicodedata
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from fedsweep.data.holdout import hold_out
from fedsweep.errors import InputError

MAX_BYTES = 4 * 2**30

_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_SIDECARS = (".txt", ".md", ".json", ".xml", ".yaml", ".yml", ".csv", ".db", ".ini", ".cache")
_TRAIN = ("train", "training")
_TEST = ("test", "testing", "val", "valid", "validation")

_Labelled = list[tuple[Path, str]]


def read_folder(folder: Path, side: int | None = None) -> list[np.ndarray]:
    """x_train, y_train, x_test and y_test. ``side`` crops and scales each image to a square."""
    found, tested = _listing(folder)
    if strange := {label for _, label in tested} - {label for _, label in found}:
        raise InputError(f"the test images have a class {min(strange)!r} that train/ lacks")
    if len({label for _, label in found}) < 2:
        raise InputError(f"it has only one class, {found[0][1]!r}; two or more are needed")
    arrays = _arrays(found, tested, side)
    if tested:
        return arrays
    return [array[part] for part in hold_out(arrays[1]) for array in arrays]


def read_as_filed(folder: Path, side: int | None = None) -> list[np.ndarray]:
    """Images and labels; and those of its test folder, if it has one."""
    return _arrays(*_listing(folder), side)


def _listing(folder: Path) -> tuple[_Labelled, _Labelled]:
    parts = {part.name.lower(): part for part in _entries(folder) if part.is_dir()}
    train = next((parts[name] for name in _TRAIN if name in parts), None)
    test = next((parts[name] for name in _TEST if name in parts), None)
    if train is None and test is not None:
        raise InputError(f"it has {test.name}/ but no train/")
    return _classes(train or folder), _classes(test) if test else []


def _arrays(found: _Labelled, tested: _Labelled, side: int | None) -> list[np.ndarray]:
    files, names = zip(*found, *tested, strict=True)
    images, labels = _stack(files, side), np.array(names)
    parts = [slice(len(found)), slice(len(found), None)][: 1 + bool(tested)]
    return [array[part] for part in parts for array in (images, labels)]


def _name(path: Path) -> str:
    """macOS writes é as two characters, and other systems as one."""
    return unicodedata.normalize("NFC", path.name)


def _entries(folder: Path) -> list[Path]:
    visible = (p for p in folder.iterdir() if not p.name.startswith((".", "__MACOSX")))
    return sorted(visible, key=_name)


def _classes(folder: Path) -> _Labelled:
    found: _Labelled = []
    for sub in filter(Path.is_dir, _entries(folder)):
        if not (files := list(_files(sub))):
            raise InputError(f"the class folder {sub} has no images")
        found += [(file, _name(sub)) for file in files]
    if not found:
        raise InputError(
            f"{folder.name}/ has no sub-folders; put each class's images in one, such as "
            f"{folder.name}/cat/ and {folder.name}/dog/"
        )
    return found


def _files(folder: Path) -> Iterator[Path]:
    for entry in _entries(folder):
        if entry.is_dir():
            yield from _files(entry)
        elif not entry.name.lower().endswith(_SIDECARS):
            yield entry


def _stack(files: tuple[Path, ...], side: int | None) -> np.ndarray:
    """(N, height, width, channels), with one channel if every image is grey."""
    images: list[np.ndarray] = []
    largest = 0
    for file in files:
        images.append(image := _pixels(file, side))
        largest = max(largest, image.nbytes)
        if image.shape[:2] != images[0].shape[:2]:
            sizes = [f"{one.shape[1]}×{one.shape[0]}" for one in (images[0], image)]
            raise InputError(
                f"{files[0]} is {sizes[0]} but {file} is {sizes[1]}; give the dataset an "
                "image_size, such as 32, to scale them alike"
            )
        if image.dtype != images[0].dtype:
            raise InputError(f"only one of {files[0]} and {file} has 8 bits a channel")
        if largest * len(files) > MAX_BYTES:
            raise InputError(
                f"its {len(files):,} images would take {largest * len(files) / 2**30:,.1f} GiB, "
                f"and the limit is {MAX_BYTES / 2**30:g}; give the dataset a small image_size"
            )
    shape = max(image.shape for image in images)
    return np.stack([np.broadcast_to(image, shape) for image in images])


def _pixels(file: Path, side: int | None) -> np.ndarray:
    """Upright, on white where transparent. More than 8 bits of grey become floats."""
    try:
        with Image.open(file, formats=_FORMATS) as stored:
            image = ImageOps.exif_transpose(stored)
        if image.mode.startswith(("I", "F")):
            image = image.convert("F")
        elif image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")
        elif image.mode != "L":
            image = image.convert("RGB")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(
            f"{file} is not a whole image in one of {', '.join(_FORMATS)} ({error})"
        ) from error
    pixels = np.atleast_3d(np.asarray(ImageOps.fit(image, (side, side)) if side else image))
    return pixels[..., :1].copy() if (pixels == pixels[..., :1]).all() else pixels
