"""Arrays and work across devices: replicated on this host to score, sharded over all hosts to train."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, PyTree

from gptjax.devices import local
from gptjax.devices.device import Device

AXIS = "devices"


@dataclass(frozen=True)
class Cluster:
    """The devices of a job as a value."""

    device: Device
    count: int
    per_host: int

    @classmethod
    def present(cls) -> "Cluster":
        return cls(local.device(), jax.device_count(), jax.local_device_count())

    def for_rows(self, rows: int) -> "Cluster":
        """Less any device of a single host that would get none of the rows."""
        return self if self.count > self.per_host else Cluster(self.device, *[min(self.count, rows)] * 2)

    def shared_among(self, workers: int) -> "Cluster":
        """What each of several processes on one host gets."""
        device = replace(self.device, memory=self.device.memory // (workers if self.device.shares_memory else 1))
        return self if workers == 1 else Cluster(device, *[max(self.count // workers, 1)] * 2)

    @property
    def sharing(self) -> int:
        """The devices that draw on one memory."""
        return self.per_host if self.device.shares_memory else 1


@functools.cache
def local_mesh(count: int | None = None) -> Mesh:
    return Mesh(jax.local_devices()[:count], AXIS)


def aligned(array: np.ndarray, dtype: str = "float32") -> np.ndarray:
    """The array at an address where all CPU devices can share it rather than copy it."""
    if array.dtype == dtype and array.flags.c_contiguous and array.ctypes.data % 64 == 0:
        return array
    memory = np.empty(array.size * jnp.dtype(dtype).itemsize + 64, np.uint8)
    start = -memory.ctypes.data % 64
    result = memory[start : start - 64].view(jnp.dtype(dtype)).reshape(array.shape)
    result[...] = array
    return result


def replicate(arrays: PyTree, mesh: Mesh) -> PyTree:
    return jax.device_put(arrays, NamedSharding(mesh, PartitionSpec()), may_alias=True)


def on_first_device(replicated: PyTree) -> PyTree:
    return jax.tree.map(lambda array: array.addressable_data(0), replicated)


def training_devices(count: int) -> list[jax.Device]:
    return sorted(jax.devices(), key=lambda device: device.process_index)[:count]


def shard_count(local_devices: int, layers: int) -> int:
    """Layers are dealt out among the shards, so a count that leaves many shards empty is of no use."""
    return max(n for n in range(1, local_devices + 1) if local_devices % n == 0 and 2 * (-layers % n) <= layers)


class DataParallel:
    """The devices of a training step. Each holds one shard of the state, and each host all of the shards."""

    def __init__(self, devices: Sequence[jax.Device], layers: int) -> None:
        self.devices = devices
        self.local = [i for i, device in enumerate(devices) if device.process_index == jax.process_index()]
        self.shards = shard_count(len(self.local), layers)
        self.replicas = np.arange(len(devices)).reshape(-1, self.shards)  # each row holds the whole state

    def pmap(self, step: Callable) -> Callable:
        """Its first argument is donated. The next two methods work inside it."""
        return jax.pmap(step, AXIS, devices=self.devices, donate_argnums=0)

    def all_gather(self, shard: Array) -> Array:
        bits = shard.view("uint16") if shard.itemsize == 2 else shard  # or XLA may send bfloat16 as float32
        return jax.lax.all_gather(bits, AXIS, axis_index_groups=self.replicas.tolist(), tiled=True).view(shard.dtype)

    def reduce_scatter(self, arrays: PyTree) -> PyTree:
        """This device's shard of the sum over all devices."""
        shard = jax.lax.psum_scatter(arrays, AXIS, axis_index_groups=self.replicas.tolist(), tiled=True)
        return (
            jax.lax.psum(shard, AXIS, axis_index_groups=self.replicas.T.tolist()) if self.replicas[1:].size else shard
        )

    def scatter(self, array: np.ndarray, *, sharded: bool) -> Array:
        """From the host, with the sharding of the step's results: any other would compile the step twice."""
        shards = np.split(array, self.shards) if sharded else [array]
        sharding = NamedSharding(Mesh([self.devices[i] for i in self.local], AXIS), PartitionSpec(AXIS))
        return jax.device_put(np.stack(shards * (len(self.local) // len(shards))), sharding)

    def to_host(self, sharded: Array) -> np.ndarray:
        """A copy: the next step reuses the array's memory."""
        return np.concatenate(np.asarray(sharded)[: self.shards])
