"""Read a user's image files from a folder that has one sub-folder for each class.

The class folders are either directly in that folder, or in ``train/`` with an optional ``test/``.
"""

import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from fedsweep.data.holdout import hold_out
from fedsweep.errors import InputError

MAX_BYTES = 4 * 2**30
"""The most memory that all of a folder's images may take once they are decoded."""

_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_SIDECARS = (".txt", ".md", ".json", ".xml", ".yaml", ".yml", ".csv", ".db", ".ini", ".cache")
"""The endings of files that often lie among images, and that are skipped."""
_TRAIN_FOLDER_NAMES = ("train", "training")
_TEST_FOLDER_NAMES = ("test", "testing", "val", "valid", "validation")

_LabelledFiles = list[tuple[Path, str]]
"""Image files, each with the name of its class."""


def read_images_with_test_set(folder: Path, side: int | None = None) -> list[np.ndarray]:
    """Return x_train, y_train, x_test and y_test from a folder of images, labelled by class name.

    If the folder has no test set, a part of each class is held out as one. With ``side``, each
    image is cropped and scaled to a square with a side of so many pixels.
    """
    train_files, test_files = _list_train_and_test(folder)
    train_classes = {label for _, label in train_files}
    unknown_classes = {label for _, label in test_files} - train_classes
    if unknown_classes:
        raise InputError(f"the test images have a class {min(unknown_classes)!r} that train/ lacks")
    if len(train_classes) < 2:
        raise InputError(f"it has only one class, {min(train_classes)!r}; two or more are needed")
    arrays = _read_labelled(train_files, test_files, side)
    if test_files:
        return arrays
    images, labels = arrays
    train_rows, test_rows = hold_out(labels)
    return [images[train_rows], labels[train_rows], images[test_rows], labels[test_rows]]


def read_images(folder: Path, side: int | None = None) -> list[np.ndarray]:
    """Read a folder of images that has a sub-folder for each class, and return a list of arrays.

    The list is [images, labels], or [images, labels, test images, test labels] if there are folders
    for training and testing. Images are (N, height, width, channels), and a label is the name of
    the image's sub-folder. With ``side``, each image is cropped and scaled to a square with a side
    of so many pixels.
    """
    train_files, test_files = _list_train_and_test(folder)
    return _read_labelled(train_files, test_files, side)


def _list_train_and_test(folder: Path) -> tuple[_LabelledFiles, _LabelledFiles]:
    """List the training images and the test images in a folder, as (path, class name) pairs.

    Each class has a sub-folder, either directly in ``folder`` or within folders such as train/ and
    test/. Without a test folder, the second list is empty.
    """
    subfolders = {entry.name.lower(): entry for entry in _visible_entries(folder) if entry.is_dir()}
    train = next((subfolders[name] for name in _TRAIN_FOLDER_NAMES if name in subfolders), None)
    test = next((subfolders[name] for name in _TEST_FOLDER_NAMES if name in subfolders), None)
    if train is None and test is not None:
        raise InputError(f"it has {test.name}/ but no train/")
    train_files = _list_by_class(train or folder)
    test_files = _list_by_class(test) if test else []
    return train_files, test_files


def _read_labelled(
    train_files: _LabelledFiles, test_files: _LabelledFiles, side: int | None
) -> list[np.ndarray]:
    """Read two lists of (image file, class name) pairs, and return their images and labels.

    The result is [x_train, y_train], followed by x_test and y_test if there are test files. With
    ``side``, each image is cropped and scaled to a square with a side of so many pixels.
    """
    # Both sets are read together, so that they get one size and one number of channels.
    all_files = train_files + test_files
    images = _stack_images([file for file, _ in all_files], side)
    labels = np.array([label for _, label in all_files])
    if not test_files:
        return [images, labels]
    count = len(train_files)
    return [images[:count], labels[:count], images[count:], labels[count:]]


def _normalised_name(path: Path) -> str:
    """Return a file's name in Unicode's composed form, which is the same on every system."""
    # macOS writes é as two characters, and other systems as one.
    return unicodedata.normalize("NFC", path.name)


def _visible_entries(folder: Path) -> list[Path]:
    """Return a folder's files and sub-folders, sorted by name and without the hidden ones."""
    visible = [path for path in folder.iterdir() if not path.name.startswith((".", "__MACOSX"))]
    return sorted(visible, key=_normalised_name)


def _list_by_class(folder: Path) -> _LabelledFiles:
    """Return the image files in each sub-folder, with that sub-folder's name as their class."""
    labelled: _LabelledFiles = []
    for class_folder in filter(Path.is_dir, _visible_entries(folder)):
        files = list(_image_files(class_folder))
        if not files:
            raise InputError(f"the class folder {class_folder} has no images")
        labelled += [(file, _normalised_name(class_folder)) for file in files]
    if not labelled:
        raise InputError(
            f"{folder.name}/ has no sub-folders; put each class's images in one, such as "
            f"{folder.name}/cat/ and {folder.name}/dog/"
        )
    return labelled


def _image_files(folder: Path) -> Iterator[Path]:
    """Yield the files at any depth in a folder, except hidden ones and notes or metadata."""
    for entry in _visible_entries(folder):
        if entry.is_dir():
            yield from _image_files(entry)
        elif not entry.name.lower().endswith(_SIDECARS):
            yield entry


def _stack_images(files: Sequence[Path], side: int | None) -> np.ndarray:
    """Return the images as (N, height, width, channels), with one channel if all are grey.

    Images are refused if they differ in size or bit depth, or if they would take too much memory.
    """
    images: list[np.ndarray] = []
    largest_bytes = 0
    for file in files:
        image = _read_image(file, side)
        images.append(image)
        first = images[0]
        if image.shape[:2] != first.shape[:2]:
            raise InputError(
                f"{files[0]} is {first.shape[1]}×{first.shape[0]} but {file} is "
                f"{image.shape[1]}×{image.shape[0]}; give the dataset an image_size, such as 32, "
                "to scale them alike"
            )
        if image.dtype != first.dtype:
            raise InputError(f"only one of {files[0]} and {file} has 8 bits a channel")
        largest_bytes = max(largest_bytes, image.nbytes)
        total_bytes = largest_bytes * len(files)
        if total_bytes > MAX_BYTES:
            raise InputError(
                f"its {len(files):,} images would take {total_bytes / 2**30:,.1f} GiB, "
                f"and the limit is {MAX_BYTES / 2**30:g}; give the dataset a small image_size"
            )
    shape = max(image.shape for image in images)
    return np.stack([np.broadcast_to(image, shape) for image in images])


def _read_image(file: Path, side: int | None) -> np.ndarray:
    """Return an image file's pixels, (height, width, channels), with one channel if it is grey.

    The image is turned upright, and laid on white where it is transparent. Grey of more than 8 bits
    becomes floats. With ``side``, the image is cropped and scaled to a square of that size.
    """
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
    if side:
        image = ImageOps.fit(image, (side, side))
    pixels = np.atleast_3d(np.asarray(image))
    first_channel = pixels[..., :1]
    is_grey = (pixels == first_channel).all()
    return first_channel.copy() if is_grey else pixels
