"""Probes with no needle, whose whole text is the question: it grows with the length."""

import abc
from collections.abc import Sequence

import numpy as np

from gptjax.data.tasks.base import Example, Trial
from gptjax.data.tasks.probe import Probe


class Listing(Probe):
    """As in RULER, an example is the largest that fits, and so may be a little shorter than the length."""

    @abc.abstractmethod
    def sized_trial(self, generator: np.random.Generator, size: int, length: int) -> Trial:
        """Its text is its `instruction`, and grows with `size`, from 1."""

    def trial(self, generator: np.random.Generator) -> Trial:
        return self.sized_trial(generator, 1, 0)

    @property
    def has_depth(self) -> bool:
        return False

    def _draw_together(self, generator: np.random.Generator, length: int, depths: Sequence[float]) -> list[Example]:
        seed, whole = generator.integers(2**63), length + len(self._opening)

        def of_size(size: int) -> Example:
            return self._encoded(self.sized_trial(np.random.default_rng(seed), size, whole), [])

        low, high, best = 1, None, of_size(1)
        while self.length_of(best) < length and (high is None or high - low > max(low // 200, 1)):
            size = 4 * low if high is None else (low + high) // 2
            if self.length_of(example := of_size(size)) <= length:
                low, best = size, example
            else:
                high = size
        return [best]
