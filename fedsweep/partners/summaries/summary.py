"""The one file that leaves a partner: a summary of noisy sums, or by agreement of exact ones."""

import json
from functools import cached_property
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import AfterValidator, Field, model_validator

from fedsweep.clients.sums import Rows, Sums, compute_sums, rounded
from fedsweep.errors import InputError, checked_name
from fedsweep.partners.summaries import plausibility
from fedsweep.partners.summaries.calibration import Calibration, Release, StoredNumber
from fedsweep.partners.summaries.dictionary import Dictionary
from fedsweep.partners.summaries.privacy import Privacy
from fedsweep.partners.summaries.releases import private_releases
from fedsweep.seeds import digest
from fedsweep.tables.scales import TypicalSize, typical_size
from fedsweep.yamlfile import Section

FORMAT: Literal[2] = 2
"""The version of the summary's format. Version 1 has exact sums only, and no period."""

_FEWEST_FOR_A_SCALE = 20

_Label = Annotated[str, AfterValidator(checked_name)]


class _SummaryFile(Section):
    """What both kinds of summary have in common."""

    summary: Literal[1, 2]
    """The version of the format."""
    name: _Label
    period: _Label | None = None
    overrides: list[Literal["keep_columns", "keep_duplicates"]] = Field([], max_length=2)
    """The options by which the partner overrode the checks of its table."""
    dictionary: Dictionary

    def as_json(self) -> dict[str, Any]:
        """Return the content of this file of sums as a dict for JSON, without the checksum."""
        content = self.model_dump(mode="json", exclude_defaults=True)
        return content | {"dictionary": self.dictionary.as_json()}

    @cached_property
    def checksum(self) -> str:
        """A hash of the JSON content of the file of sums that a partner sends in place of its rows.

        It shows whether the file was edited or damaged. Other line endings or spacing do not change
        it.
        """
        return digest(self.as_json())

    @property
    def sums_checksum(self) -> str:
        """A hash of only the numbers in the file of sums that a partner sends in place of its rows.

        It leaves out the partner's name, the period and the column definitions, so it reveals the
        same sums when they are sent twice under different names.
        """
        content = self.as_json()
        return digest([content[key] for key in content if key not in _SummaryFile.model_fields])

    def text(self) -> str:
        """Return the JSON text of a partner's file of sums, with its checksum.

        Each key, each vector of noisy sums and each row of a matrix is on a line of its own.
        """
        lines = []
        content: dict[str, Any] = {"checksum": self.checksum, **self.as_json()}
        for key, value in content.items():
            if key == "releases":
                parts = [f'  "{name}": {json.dumps(release)}' for name, release in value.items()]
                written = "{\n" + ",\n".join(parts) + "\n }"
            elif key == "products":
                written = "[\n" + ",\n".join(f"  {json.dumps(row)}" for row in value) + "\n ]"
            else:
                written = json.dumps(value, ensure_ascii=False)
            lines.append(f' "{key}": {written}')
        return "{\n" + ",\n".join(lines) + "\n}\n"


class PrivateSummary(_SummaryFile):
    """A summary in which every number that comes from the table is differentially private."""

    summary: Literal[2]
    releases: dict[str, Release]

    @model_validator(mode="after")
    def _check_possible(self) -> Self:
        """Refuse noisy sums that no table could give, or whose column definitions are unusable."""
        if changes := self.dictionary.needed_changes():
            raise InputError(f"dictionary: it cannot make summaries; {changes[0]}")
        plausibility.check_releases(self.calibration, self.privacy)
        return self

    @property
    def privacy(self) -> Privacy:
        """The (ε, δ) of differential privacy with which these noisy sums were made.

        An ``InputError`` is raised if the file's agreed settings ask for exact sums instead.
        """
        if self.dictionary.privacy is None:
            raise InputError("releases: it has noisy sums, but its dictionary asks for exact ones")
        return self.dictionary.privacy

    @cached_property
    def calibration(self) -> Calibration:
        """An object that estimates a partner's statistics from its differentially private sums.

        It gives the number of people, the means of the features and the label, and the bounds to
        which each person's data were clipped.
        """
        return Calibration(self.dictionary, self.releases)


class ExactSummary(_SummaryFile):
    """A summary of exact sums, from which rows can be recovered."""

    rows: int = Field(ge=2, le=plausibility.MOST_PEOPLE)
    count: float = Field(gt=1)
    cases: int | None = Field(ge=0)
    missing: float = Field(ge=0, le=1)
    scales: dict[str, TypicalSize]
    """The size of each column of measurements, by which partners' units are compared."""
    means: list[StoredNumber]
    products: list[list[StoredNumber]]
    """The lower triangle of the matrix of ``Sums.products``."""

    @model_validator(mode="after")
    def _check_possible(self) -> Self:
        """Refuse exact sums that have the wrong size for the agreed columns, or are impossible.

        They are also refused if the partners agreed on sums with privacy noise.
        """
        dictionary = self.dictionary
        if self.summary > 1 and dictionary.privacy:
            raise InputError("products: it has exact sums, but its dictionary asks for noisy ones")
        width = dictionary.design.width + dictionary.nonlinear + dictionary.outcome.outputs
        if len(self.means) != width:
            raise InputError(f"means: there must be {width:,}, for the features of its dictionary")
        if [len(row) for row in self.products] != list(range(1, width + 1)):
            raise InputError("products: the matrix is not of the size that its dictionary makes")
        plausibility.check_exact_sums(self.sums, dictionary)
        return self

    @property
    def privacy(self) -> None:
        """The differential-privacy guarantee, which is always None since the sums have no noise."""
        return None

    @cached_property
    def sums(self) -> Sums:
        """The partner's counts, means and sums of products, with the full symmetric matrix.

        The file holds only the matrix's lower triangle.
        """
        matrix = np.zeros((len(self.means),) * 2)
        matrix[np.tril_indices(len(matrix))] = np.concatenate(self.products)
        products = matrix + np.tril(matrix, -1).T
        return Sums(self.rows, self.count, self.cases, self.missing, np.array(self.means), products)


Summary = PrivateSummary | ExactSummary


def summarise(rows: Rows, dictionary: Dictionary, name: str, period: str | None) -> Summary:
    """Return a summary: the sums over a partner's rows that it sends in place of the rows.

    ``dictionary`` has the agreed columns and privacy guarantee. With a guarantee, each call draws
    new noise, and without one the sums are exact. The result is marked with the partner's ``name``
    and the ``period`` that is paid for, such as "2026 Q3".
    """
    heading: dict[str, Any] = {
        "summary": FORMAT,
        "name": name,
        "period": period,
        "dictionary": dictionary,
    }
    if dictionary.privacy:
        releases = private_releases(rows, dictionary, dictionary.privacy)
        return PrivateSummary(**heading, releases=releases)
    design = dictionary.design
    missing = [
        np.mean(cells == variable.levels - 1 if variable.levels else np.isnan(cells))
        for cells, variable in zip(rows.cells, design.variables, strict=True)
    ]
    sums = compute_sums(rows, design, dictionary.outcome.kind, float(np.mean(missing)))
    # What is only rounding error is written as zero.
    products = np.where(
        np.abs(sums.products) > 1e-11 * np.abs(sums.products).max(), sums.products, 0
    )
    return ExactSummary(
        **heading,
        rows=sums.rows,
        cases=sums.cases,
        count=round(sums.count, 3),
        missing=round(float(np.mean(missing)), 2),
        scales=_scales(rows, dictionary),
        means=rounded(sums.means.round(12)),
        products=[rounded(row[: at + 1]) for at, row in enumerate(products)],
    )


def _scales(rows: Rows, dictionary: Dictionary) -> dict[str, TypicalSize]:
    """Return by name the median and spread, to two digits, of each column with many numbers.

    A numeric label is included. The payer compares these between partners to find differing units.
    ``dictionary`` has the agreed columns, which name the arrays in ``rows``.
    """
    outcome, scales = dictionary.outcome, {}
    columns = dict(zip(dictionary.names, rows.cells, strict=True))
    if outcome.kind == "amounts":
        columns[outcome.column] = outcome.in_own_unit(rows.labels[:, 0])
    for name, cells in columns.items():
        known = cells[~np.isnan(cells)]
        if (
            cells.dtype.kind == "f"
            and len(known) >= _FEWEST_FOR_A_SCALE
            and (scale := typical_size(known))
        ):
            scales[name] = scale.rounded()
    return scales


def period_key(period: str | None) -> str:
    """Return a key that is equal for one period however it is typed, as 2026 Q4 and 2026-q4 are."""
    return "".join((period or "").casefold().replace("-", " ").replace("_", " ").split())
