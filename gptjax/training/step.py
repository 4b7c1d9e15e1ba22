"""The training step: the only pmap of training."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Float, PyTree

from gptjax.config.schema import Config
from gptjax.data.batches import Batch
from gptjax.heap import release_stranded_memory
from gptjax.model.loss import head_matrix, weighted_loss
from gptjax.model.transformer import Transformer, sequential_tokens
from gptjax.model.weights import Weights
from gptjax.training.optimizer import learning_rate_schedule, make_optimizer
from gptjax.training.packing import Packed, Packing, count_shares

AXIS = "devices"
CPU_PASS_TOKENS = 1024  # enough to repay adding up the gradients
CPU_PASS_STREAM = 2**21  # tokens × layers × width: enough to repay starting a small model's kernels


class State(NamedTuple):
    """On the devices: each holds its share of every `Packed` array, and a copy of all else."""

    weights: Packed  # float32, whatever the dtype of the products
    optimizer: Any


class Metrics(NamedTuple):
    loss: float
    gradient_norm: float
    learning_rate: float
    stop: bool  # whether any host has asked to stop


def step_devices(batch_size: int, accumulation: int) -> list[jax.Device]:
    """All the devices, less any of a single host that would get no sequence."""
    if jax.process_count() > 1:
        return sorted(jax.devices(), key=lambda device: device.process_index)
    return jax.devices()[: -(-batch_size // accumulation)]


def split_batch(config: Config, devices: int) -> tuple[int, int]:
    """The passes of a step, and the rows that a device takes in each.

    On a CPU a larger pass is no faster, and takes more memory, so there the passes are split further.
    """
    train, model = config.train, config.model
    rows = -(-train.batch_size // (devices * train.accumulation))
    if jax.default_backend() != "cpu":
        return train.accumulation, rows
    tokens = max(CPU_PASS_TOKENS, CPU_PASS_STREAM // (model.layers * model.width))
    enough = min(-(-tokens // train.seq_len), rows)
    fewer = next((n for n in range(enough, 8 * enough) if rows % n == 0), enough)  # without padding, if it can be
    return train.accumulation * -(-rows // fewer), fewer


class TrainingStep:
    def __init__(self, transformer: Transformer, config: Config, devices: list[jax.Device] | None = None) -> None:
        self.transformer, self.seed, self.clip_norm = transformer, config.seed, config.optimizer.clip_norm
        self.optimizer = make_optimizer(config.optimizer, config.train.steps)
        self.schedule = learning_rate_schedule(config.optimizer, config.train.steps)

        devices = devices or step_devices(config.train.batch_size, config.train.accumulation)
        local = [i for i, device in enumerate(devices) if device.process_index == jax.process_index()]
        passes, rows = split_batch(config, len(devices))
        # This host's rows of the global batch. Those past its end are padding, and weigh nothing.
        self.rows = np.arange(len(devices) * passes * rows).reshape(len(devices), passes, rows)[local]
        self.sharding = NamedSharding(Mesh([devices[i] for i in local], AXIS), PartitionSpec(AXIS))

        self.packing = Packing(
            transformer.architecture, count_shares(transformer.architecture.config.layers, len(local))
        )
        # The devices of one group hold the state between them.
        self._groups = np.arange(len(devices)).reshape(-1, self.packing.shares)
        self._step = jax.pmap(self._update, AXIS, devices=devices, donate_argnums=0)

    def __call__(self, state: State, batch: Batch, step: int, stop: bool = False) -> tuple[State, Array]:
        """Update number `step`, from 0. `batch` holds `self.rows`. The old state is donated.

        The metrics come as one array, so that fetching them is one transfer: see `fetch_metrics`.
        """
        release_stranded_memory()
        return self._step(state, batch, self.rows, np.tile(np.int32([step, stop]), (len(self.rows), 1)))

    def _update(self, state: State, batch: Batch, rows: Array, step_and_stop: Array) -> tuple[State, Array]:
        (step, stop), weights = step_and_stop, self._gather(state.weights)

        def add_pass(sums: PyTree, part: tuple[Batch, Array]) -> tuple[PyTree, None]:
            loss, grads = jax.value_and_grad(self._loss)(weights, *part, step)
            return jax.tree.map(jnp.add, sums, (loss, grads)), None

        (loss, grads), _ = jax.lax.scan(add_pass, (0.0, jax.tree.map(jnp.zeros_like, weights)), (batch, rows))
        grads = self._sum_own_share(self.packing.pack(grads, jnp))
        square = optax.tree.norm(grads, squared=True) / len(self._groups)
        loss, targets, square, stop = jax.lax.psum(jnp.stack([loss, batch.weights.sum(), square, stop]), AXIS)

        # One division by all the targets: passes and devices may hold different numbers of them.
        scale = 1 / jnp.maximum(targets, 1)
        loss, norm = scale * loss, scale * jnp.sqrt(square)
        if self.clip_norm:
            scale *= jnp.minimum(self.clip_norm / norm, 1)
        updates, optimizer = self.optimizer.update(optax.tree.scale(scale, grads), state.optimizer, state.weights)
        metrics = jnp.stack([loss, norm, self.schedule(step), stop])
        return State(Packed(*optax.apply_updates(state.weights, updates)), optimizer), metrics

    def _gather(self, share: Packed) -> Weights:
        def gather(x: Array) -> Array:
            bits = x.view(f"uint{8 * x.itemsize}")  # XLA's CPU back end would widen bfloat16 for the journey
            return jax.lax.all_gather(bits, AXIS, axis_index_groups=self._groups.tolist(), tiled=True).view(x.dtype)

        # Matrices travel in the dtype of the products, and come back as float32 so that their gradients are.
        matrices = tuple(gather(x.astype(self.transformer.dtype)) for x in share.matrices)
        weights = self.packing.unpack(Packed(matrices, tuple(map(gather, share.rest))))
        return jax.tree.map(lambda x: x.astype(jnp.float32), weights)

    def _sum_own_share(self, grads: Packed) -> Packed:
        share = jax.lax.psum_scatter(grads, AXIS, axis_index_groups=self._groups.tolist(), tiled=True)
        return jax.lax.psum(share, AXIS, axis_index_groups=self._groups.T.tolist()) if len(self._groups) > 1 else share

    def _loss(self, weights: Weights, batch: Batch, rows: Array, step: Array) -> Float[Array, ""]:
        inputs, targets = batch.ids[:, :-1], batch.ids[:, 1:]
        tokens = sequential_tokens(inputs.shape[1])
        if batch.in_document is not None:
            tokens = tokens._replace(index=jnp.asarray(batch.in_document))
        if batch.position is not None:
            tokens = tokens._replace(position=jnp.asarray(batch.position))
        keys = None
        if self.transformer.architecture.config.dropout:
            step_key = jax.random.fold_in(jax.random.key(self.seed), step)
            keys = jax.vmap(lambda row: jax.random.fold_in(step_key, row))(rows)
        hidden = self.transformer.run(weights, inputs, tokens, dropout_keys=keys)[0].reshape(targets.size, -1)
        dtype = self.transformer.dtype
        return weighted_loss(head_matrix(weights), hidden, targets.ravel(), batch.weights.ravel(), dtype)


def fetch_metrics(metrics: Array) -> Metrics:
    """Waits for the step that made them."""
    loss, gradient_norm, learning_rate, stop = np.asarray(metrics.addressable_data(0)).ravel().tolist()
    return Metrics(loss, gradient_norm, learning_rate, stop > 0)
