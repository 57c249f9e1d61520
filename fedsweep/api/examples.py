"""Copies out the example files that ship with fedsweep."""

from pathlib import Path

from fedsweep.errors import InputError


def init(folder: str | Path = ".") -> list[Path]:
    """Copy the example configs, cluster.yaml and constraints.txt into a folder.

    Returns the files that were written. A file that is there already stays as it is.
    """
    package = Path(__file__).parents[1]
    # A wheel carries them inside the package; an editable install has them in its checkout.
    source = package / "examples" if (package / "examples").is_dir() else package.parent
    configs = sorted(source.glob("configs/*.*"))
    written = []
    for file in [*configs, source / "cluster.yaml", source / "constraints.txt"]:
        target = Path(folder).expanduser() / file.relative_to(source)
        if target.exists():
            continue
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(file.read_bytes())
        except OSError as error:
            raise InputError(f"cannot write {target}: {error.strerror}") from error
        written.append(target)
    return written
