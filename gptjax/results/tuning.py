"""A tuned axis: each setting of the other axes tries all of its values on one seed, and keeps the best."""

from collections.abc import Mapping
from typing import NamedTuple

Place = Mapping[str, str]  # a cell's value on each axis, and its stage


def setting_of(place: Place, tuned: str) -> tuple[str, ...]:
    """What a cell has in common with those that share its choice."""
    return tuple(value for axis, value in place.items() if axis not in (tuned, "seed", "stage"))


class Tuning(NamedTuple):
    """One setting's trials."""

    axis: str
    setting: tuple[str, ...]
    losses: dict[str, float | None]  # on the validation text, by value; None if the run failed or is yet to come
    is_decided: bool

    @property
    def label(self) -> str:
        return ", ".join(self.setting) or "all runs"

    @property
    def best(self) -> str | None:
        scored = {value: loss for value, loss in self.losses.items() if loss is not None}
        return min(scored, key=scored.__getitem__) if scored and self.is_decided else None

    @property
    def is_at_edge(self) -> bool:
        """Whether the values are numbers, and the best is the least or the greatest."""
        try:
            numbers = sorted(map(float, self.losses))
        except ValueError:
            return False
        return self.best is not None and float(self.best) in (numbers[0], numbers[-1])
