"""The one place where a kernel is chosen."""

from dataclasses import dataclass

from jaxtyping import Array

from gptjax.devices.device import Device
from gptjax.errors import UserError
from gptjax.kernels.banded import Banded
from gptjax.kernels.base import Kernel, Keys, Queries, Workload
from gptjax.kernels.blockwise import Blockwise
from gptjax.kernels.cudnn import Cudnn
from gptjax.kernels.dense import Dense
from gptjax.kernels.splash import Splash
from gptjax.position.base import Params
from gptjax.position.combined import LayerPosition

KERNELS: dict[str, type[Kernel]] = {kind.name: kind for kind in (Cudnn, Splash, Banded, Dense, Blockwise)}  # best first


@dataclass(frozen=True)
class BestKernel(Kernel):
    """Hands each call to the first kernel that can express it and suits its size on `device`."""

    device: Device
    requested: str = "auto"  # or the name of a kernel
    positions: int = 0  # all lie below this, if they are not simply 0, 1, 2, …
    packed: bool = False
    training: bool = False
    name = "auto"

    def chosen_for(self, position: LayerPosition, workload: Workload) -> Kernel:
        positions = max(self.positions, workload.positions)
        workload = workload._replace(positions=positions, packed=self.packed, training=self.training)
        if kind := KERNELS.get(self.requested):
            if not (reason := kind.unsupported_reason(position, workload, self.device)):
                return kind.tuned_for(position, workload, self.device)
            if workload.is_whole:  # decoding from a cache may still use another
                raise UserError(f"model.attention={kind.name} cannot run: {reason}. Use auto.")
        efficient = (kind for kind in KERNELS.values() if kind.is_efficient(position, workload, self.device))
        best = next(kind for kind in efficient if not kind.unsupported_reason(position, workload, self.device))
        return best.tuned_for(position, workload, self.device)

    def __call__(self, position: LayerPosition, params: tuple[Params, ...], queries: Queries, keys: Keys) -> Array:
        _, kv_heads, count, head_size = keys.vectors.shape
        workload = Workload(queries.vectors.shape[3], count, kv_heads, head_size, keys.vectors.dtype.name, count)
        return self.chosen_for(position, workload)(position, params, queries, keys)
