"""A slow fall with distance that begins where training ended, and then levels off."""

from dataclasses import dataclass, replace
from typing import Self

import jax.numpy as jnp
from jaxtyping import Array, Float

from gptjax.position.base import Params, Scheme, Shape, Tile
from gptjax.validation import Count, Positive


@dataclass(frozen=True)
class FarDecay(Scheme):
    """A key at k·L weighs k^-power as much, so each doubling of distance adds about as much weight as the last.

    Past `until`·L it falls no further, which leaves a sharp match within reach at any distance.
    """

    power: Positive = 1.0
    until: Count = 32
    length: Count | None = None  # L; by default, the training length

    def resolve(self, shape: Shape) -> Self:
        return replace(self, length=self.length or shape.train_length)

    def bias(self, params: Params, tile: Tile) -> Float[Array, "Q K"]:
        assert self.length, "resolve the scheme first"
        return -self.power * jnp.log(jnp.clip(tile.distance / self.length, 1, self.until))
