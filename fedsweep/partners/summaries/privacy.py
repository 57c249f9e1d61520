"""The privacy guarantee that a dictionary asks for."""

from pydantic import Field

from fedsweep.yamlfile import Section


class Privacy(Section):
    """(ε, δ)-differential privacy for the addition or removal of one person, with all their rows.

    Smaller values protect more, and need more noise.
    """

    epsilon: float = Field(default=5.0, ge=0.01, le=1000)
    delta: float = Field(default=1e-6, ge=1e-15, le=0.1)

    def __str__(self) -> str:
        """Return the privacy guarantee as text, such as "ε = 5, δ = 1e-06"."""
        return f"ε = {self.epsilon:g}, δ = {self.delta:g}"


DEFAULT_PRIVACY = Privacy()


def is_weaker_than_default(privacy: Privacy | None) -> bool:
    """Return whether ε or δ is larger than the default of ε = 5 and δ = 10⁻⁶.

    None means that no noise is added at all, and gives True.
    """
    return (
        privacy is None
        or privacy.epsilon > DEFAULT_PRIVACY.epsilon
        or privacy.delta > DEFAULT_PRIVACY.delta
    )
