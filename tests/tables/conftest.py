import pytest

from fedsweep.tables.layout import TableFormat
from fedsweep.tables.reader import open_table, read_table


@pytest.fixture
def saved(tmp_path):
    def saved(content):
        path = tmp_path / "table [1].csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return saved


@pytest.fixture
def read(saved):
    def read(content, categorical=(), **options):
        return read_table(saved(content), TableFormat(**options), categorical)

    return read


@pytest.fixture
def holding(saved):
    """A table whose column ``v`` has these cells."""

    def holding(cells, name="v", **options):
        rows = "".join(f'"{cell}",{row}.5\n' for row, cell in enumerate(cells))
        return open_table(saved(f"{name},other\n{rows}"), TableFormat(**options))

    return holding
