import unicodedata

import numpy as np
import pytest
from PIL import Image

from fedsweep import InputError
from fedsweep.data import folders
from fedsweep.data.files import load_path

CLASSES = ("bird", "café", "dog")


def pictures(count=30, shape=(6, 8, 3)):
    """Each picture's first pixel is its number, and its class is that number modulo three."""
    images = np.random.default_rng(0).integers(0, 256, (count, *shape), dtype=np.uint8)
    images[:, 0, 0] = np.arange(count).reshape(-1, *[1] * (len(shape) - 2))
    return images


def save(folder, images, suffix="png", change=lambda image: image, **options):
    for number, pixels in enumerate(images):
        path = folder / CLASSES[number % 3] / f"{number:03}.{suffix}"
        path.parent.mkdir(parents=True, exist_ok=True)
        change(Image.fromarray(pixels)).save(path, **options)
    return folder


def test_a_fifth_of_each_class_is_held_out_and_pixels_keep_their_labels(tmp_path):
    images = pictures()
    data = load_path(save(tmp_path, images))
    assert np.bincount(data.y_test).tolist() == [2, 2, 2]
    x, y = np.concatenate([data.x_train, data.x_test]), np.concatenate([data.y_train, data.y_test])
    numbers = x[:, 0, 0, 0]
    assert sorted(numbers) == list(range(30))
    assert (x == images[numbers].transpose(0, 3, 1, 2)).all()
    assert (y == numbers % 3).all()


@pytest.mark.parametrize(("train", "test"), [("train", "test"), ("Training", "val")])
def test_a_given_split_equals_the_same_arrays_in_a_file(tmp_path, train, test):
    images = pictures(6)
    save(tmp_path / "set" / train, images)
    save(tmp_path / "set" / test, images[:2])
    order = np.array([0, 3, 1, 4, 2, 5])
    arrays = {"x_train": images[order], "y_train": order % 3, "x_test": images[:2]}
    np.savez(tmp_path / "set.npz", **arrays, y_test=[0, 1])
    from_file = load_path(tmp_path / "set.npz")
    assert load_path(tmp_path / "set").fingerprint() == from_file.fingerprint()


def turned():
    exif = Image.Exif()
    exif[0x0112] = 6
    return {"change": lambda image: image.transpose(Image.Transpose.ROTATE_90), "exif": exif}


@pytest.mark.parametrize(
    "how",
    [
        {"suffix": "BMP"},
        {"suffix": "tif"},
        {"suffix": "webp", "lossless": True},
        {"change": lambda image: image.convert("RGB")},
        {"change": lambda image: image.convert("RGBA")},
        {"change": lambda image: image.convert("P")},
        turned(),
    ],
)
def test_how_images_are_saved_does_not_matter(tmp_path, how):
    images = pictures(shape=(6, 8))
    clean = load_path(save(tmp_path / "clean", images))
    assert clean.shape == (1, 6, 8)
    assert load_path(save(tmp_path / "other", images, **how)).fingerprint() == clean.fingerprint()


def test_what_systems_and_tools_leave_behind_is_passed_over(tmp_path):
    clean = load_path(save(tmp_path / "clean", pictures()))
    folder = save(tmp_path / "messy" / "train", pictures())
    (folder / "café").rename(folder / unicodedata.normalize("NFD", "café"))
    for name in ("dog/.DS_Store", "dog/Thumbs.db", "dog/002.xml", "__MACOSX/x.png", "README"):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("not an image")
    (folder / "dog" / "more").mkdir()
    (folder / "dog" / "029.png").rename(folder / "dog" / "more" / "029.png")
    assert load_path(tmp_path / "messy").fingerprint() == clean.fingerprint()


def test_unequal_images_are_cropped_and_scaled_only_when_asked(tmp_path):
    save(tmp_path, pictures(shape=(6, 8)))
    wide = np.zeros((40, 200, 3), dtype=np.uint8)
    wide[:, 50:150, 0] = 255
    Image.fromarray(wide).save(tmp_path / "dog" / "wide.png")
    with pytest.raises(InputError, match=r"is 8×6 but .*wide.png is 200×40.*image_size"):
        load_path(tmp_path)
    data = load_path(tmp_path, 4)
    assert data.shape == (3, 4, 4)
    x = np.concatenate([data.x_train, data.x_test])
    assert (x == np.reshape([255, 0, 0], (3, 1, 1))).all((1, 2, 3)).sum() == 1


def test_sixteen_bits_of_grey_are_kept(tmp_path):
    images = pictures(shape=(6, 8)).astype(np.uint16) * 13
    data = load_path(save(tmp_path, images))
    assert (data.x_train[:, 0] == images[data.x_train[:, 0, 0, 0].astype(int) // 13]).all()


def test_bad_folders_name_the_cause(tmp_path, monkeypatch):
    def refused(message):
        with pytest.raises(InputError, match=message):
            load_path(tmp_path)

    refused("no sub-folders")
    save(tmp_path / "test", pictures(3))
    refused("has test/ but no train/")
    save(tmp_path / "train", pictures(2))
    refused("class 'dog' that train/ lacks")
    (tmp_path / "train" / "dog").mkdir()
    refused("dog has no images")
    whole = (tmp_path / "test" / "dog" / "002.png").read_bytes()
    (tmp_path / "train" / "dog" / "cut.png").write_bytes(whole[:90])
    refused("cut.png is not a whole image")
    (tmp_path / "train" / "dog" / "cut.png").write_bytes(whole)
    monkeypatch.setattr(folders, "MAX_BYTES", 500)
    refused("6 images would take .* image_size")


@pytest.mark.parametrize(("count", "message"), [(1, "only one class, 'bird'"), (3, "too few")])
def test_too_little_data_is_refused(tmp_path, count, message):
    with pytest.raises(InputError, match=message):
        load_path(save(tmp_path, pictures(count)))
