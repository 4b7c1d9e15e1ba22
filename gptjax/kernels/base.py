"""The interface of an attention kernel."""

import abc
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PyTree

from gptjax.devices.device import Device
from gptjax.position.base import NEVER, Params
from gptjax.position.combined import Context, LayerPosition


class Queries(NamedTuple):
    vectors: Float[Array, "B N G Q D"]  # already scaled
    context: Context  # its arrays are [B, Q, ...], or [1, Q, ...] where all rows agree
    for_sinks: Float[Array, "B N G Q D"] | None = None  # as attention sinks see them, where that differs
    own_keys: Float[Array, "B N Q D"] | None = None  # of the same tokens; they bound what far keys can weigh
    carry: Float[Array, "B N G Q E"] | None = None  # for a scheme that visits tiles nearest first
    own_values: Float[Array, "B N Q D"] | None = None  # for a scheme that has its own normaliser


class Keys(NamedTuple):
    vectors: Float[Array, "B N K D"]
    context: Context
    values: Float[Array, "B N K D"]


class Workload(NamedTuple):
    """What a choice of kernel depends on, beside the layer's schemes and the device."""

    queries: int
    keys: int
    kv_heads: int
    head_size: int
    dtype: str
    positions: int  # all lie below this
    packed: bool = False  # whether a row may hold several documents
    training: bool = False  # whether gradients are taken

    @property
    def is_whole(self) -> bool:
        """Whether the queries are all of the keys' tokens, and not a few that read a cache."""
        return self.queries == self.keys > 1

    @property
    def is_sequential(self) -> bool:
        """Whether the positions are 0, 1, 2, … in every row."""
        return not self.packed and self.positions <= self.keys


@dataclass(frozen=True)
class Kernel(abc.ABC):
    name: ClassVar[str]

    @abc.abstractmethod
    def __call__(
        self, position: LayerPosition, params: tuple[Params, ...], queries: Queries, keys: Keys
    ) -> Float[Array, "B N G Q D"]:
        """Each query's weighted sum of the values, under the layer's schemes and their parameters."""

    @classmethod
    def unsupported_reason(cls, position: LayerPosition, workload: Workload, device: Device) -> str | None:
        return None

    @classmethod
    def is_efficient(cls, position: LayerPosition, workload: Workload, device: Device) -> bool:
        """If not, it serves only when asked for by name."""
        return True

    @classmethod
    def tuned_for(cls, position: LayerPosition, workload: Workload, device: Device) -> Self:
        return cls()

    def chosen_for(self, position: LayerPosition, workload: Workload) -> "Kernel":
        """The kernel that does the work: this one, unless it delegates."""
        return self

    def chunk_size(self) -> int:
        """For recurrent layers, which take the place of attention."""
        return 64

    def scratch_bytes(self, position: LayerPosition, workload: Workload, rows: int) -> tuple[int, int]:
        """An estimate beyond queries, keys and values: what one call needs, and what it keeps for the gradient."""
        return 0, 0

    def __str__(self) -> str:
        return f"{self.name} attention"


_Side = TypeVar("_Side", Queries, Keys)


def map_tokens(function: Callable[..., Array], side: _Side, *others: _Side) -> _Side:
    """Apply `function(array, *other_arrays, token_axis)` to every array of the queries, or of the keys."""

    def of_field(name: str, *fields: PyTree) -> PyTree:
        return jax.tree.map(lambda *x: function(*x, 1 if name == "context" else x[0].ndim - 2), *fields)

    return type(side)(*map(of_field, side._fields, side, *others))


def slice_tokens(side: _Side, start: int, stop: int) -> _Side:
    return map_tokens(lambda x, axis: jax.lax.slice_in_dim(x, start, stop, axis=axis), side)


def pick(x: Array, picks: Int[Array, "B Q"], axis: int = 1) -> Array:
    """Some tokens of each row. A pick past the end is padding, and gives the last."""
    return jnp.take_along_axis(x, jnp.expand_dims(picks, [n for n in range(1, x.ndim) if n != axis]), axis, "clip")


def in_order(keys: Keys) -> Keys:
    """As their tokens came, with empty slots last."""
    places = jnp.argsort(keys.context.tokens.order, axis=1)

    def take(x: Array, axis: int) -> Array:
        return map_rows(lambda x, places: jnp.take(x, places, axis - 1), x, places)

    return map_tokens(take, keys)


def pad_tokens(side: _Side, multiple: int) -> _Side:
    """Repeat the last token up to a multiple. A copy keeps every hook finite, and no query sees a copied key."""
    count = side.vectors.shape[-2]

    def pad(x: Array, axis: int) -> Array:
        return jnp.pad(x, [(0, -count % multiple * (i == axis)) for i in range(x.ndim)], mode="edge")

    padded = map_tokens(pad, side) if count % multiple else side
    if isinstance(side, Queries):
        return padded
    tokens = padded.context.tokens._replace(order=jnp.asarray(padded.context.tokens.order).at[:, count:].set(NEVER))
    return padded._replace(context=padded.context._replace(tokens=tokens))


def map_rows(function: Callable[..., Any], *arguments: PyTree, out_axes: int | None = 0) -> Any:
    """`vmap` over the batch, in which arrays with one row are shared, and so is work on them alone."""
    rows = max(len(x) for x in jax.tree.leaves(arguments))
    axes = jax.tree.map(lambda x: 0 if len(x) == rows else None, arguments)
    arguments = jax.tree.map(lambda x: x if len(x) == rows else x[0], arguments)
    return jax.vmap(function, axes, out_axes)(*arguments)
