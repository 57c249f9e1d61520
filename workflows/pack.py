"""Copy a config and the files that it needs into a folder, for submit.sh to upload.

    python workflows/pack.py CONFIG FOLDER [fedsweep run options...]

It prints the config's path within that folder. Relative paths lead to the same files there.
"""

import argparse
import os
import shutil
import sys
from pathlib import Path

from fedsweep.cli.sweeps import parse_assignments
from fedsweep.errors import InputError, join_at_most, printable_lines
from fedsweep.runner.configs import read_study
from fedsweep.sweep.model_files import opened_files

MOST_BYTES = 95 * 2**20
"""Ray's dashboard takes an upload of 100 MiB."""


def needed(config: Path, settings: list[str]) -> dict[Path, Path]:
    """Each file to send, by the place where the config expects it."""
    with opened_files() as opened:
        study = read_study(config, parse_assignments(settings))
        given = [Path(path).expanduser() for path in study.paths()]
        on_the_head = [path for path in given if path.is_absolute()]
        if study.modules() and all(path.exists() for path in on_the_head):
            study.identified()  # A model opens its files when it is built.
    for path in on_the_head:
        print(
            f"{path} is an absolute path, so it is not sent: the head must have it.",
            file=sys.stderr,
        )
    paths = [config, *(study.folder / path for path in given if not path.is_absolute())]
    paths += [path for path in opened if not any(map(path.is_relative_to, on_the_head))]
    places = {Path(os.path.abspath(path)): path for path in paths}  # noqa: PTH100
    places |= {Path(os.path.abspath(at)): path for at, path in study.code_files().items()}  # noqa: PTH100
    for path in (path for path in places.values() if not path.exists()):
        raise InputError(f"{path} does not exist")
    return {
        place / file.relative_to(path): file
        for place, path in places.items()
        for file in (path, *path.rglob("*"))
        if file.is_file() and "__pycache__" not in file.parts
    }


def pack(config: Path, folder: Path, settings: list[str]) -> Path:
    files = needed(config := Path(os.path.abspath(config)), settings)  # noqa: PTH100
    sizes = {file: file.stat().st_size for file in files.values()}
    if sum(sizes.values()) > MOST_BYTES:
        largest = sorted(sizes, key=sizes.__getitem__, reverse=True)
        raise InputError(
            f"the config needs {sum(sizes.values()) / 2**20:,.0f} MiB, and a job can take "
            f"{MOST_BYTES >> 20}. The largest files are {join_at_most(map(str, largest), 3)}.\n"
            "Copy those to the head, and give their absolute paths there:\n"
            "  ray rsync-up cluster.yaml FILE /home/ubuntu/FILE\n"
            "  workflows/submit.sh CONFIG DIR --set datasets.NAME.path=/home/ubuntu/FILE"
        )
    root = Path(os.path.commonpath([place.parent for place in files]))
    for place, file in files.items():
        (copy := folder / place.relative_to(root)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy)
    print(
        f"Sending {join_at_most((str(place.relative_to(root)) for place in files), 10)}.",
        file=sys.stderr,
    )
    return config.relative_to(root)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("config", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--set", action="append", default=[])
    options, _ = parser.parse_known_args()
    try:
        print(pack(options.config, options.folder, options.set))
    except InputError as error:
        print(printable_lines(f"Nothing was submitted: {error}"), file=sys.stderr)
        sys.exit(2)
