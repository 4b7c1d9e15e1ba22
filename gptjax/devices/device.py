"""A device as a value, so that work can be planned for one that is not at hand."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from gptjax.errors import UserError, suggest


class Specification(NamedTuple):
    tflops: float  # the maker's dense bfloat16 peak
    gigabytes: float
    cuda_capability: float | None = None
    short_name: str = ""  # for `plan --device`


# By a part of JAX's name for the device. The first match counts.
SPECIFICATIONS = {
    "H100 PCIe": Specification(756, 80, 9.0),
    "H100 NVL": Specification(835, 94, 9.0),
    "H100": Specification(989, 80, 9.0, "h100"),
    "H200 NVL": Specification(835, 141, 9.0),
    "H200": Specification(989, 141, 9.0, "h200"),
    "A100": Specification(312, 80, 8.0, "a100"),
    "TPU v4": Specification(275, 32, None, "tpu-v4"),
    "TPU v5 lite": Specification(197, 16, None, "tpu-v5e"),
    "TPU v5": Specification(459, 95, None, "tpu-v5p"),
    "TPU v6 lite": Specification(918, 32, None, "tpu-v6e"),
}
GPU_MEMORY_SHARE = 0.9  # that a command may take


@dataclass(frozen=True)
class Device:
    """A GPU or TPU. `Cpu` overrides the choices below."""

    platform: str
    kind: str  # as JAX names it
    memory: int  # the bytes that a process may use
    cuda_capability: float | None = None  # of an NVIDIA GPU: 8.0 is Ampere, 9.0 Hopper
    is_present: bool = False  # so that a kernel can be tried on it

    dense_length: ClassVar[int] = 512  # attention is dense up to here
    logits_per_chunk: ClassVar[int] = 2**28  # of the loss
    scoring_tokens: ClassVar[int] = 65_536  # in one call
    static_loops: ClassVar[bool] = True  # in blockwise attention
    shares_memory: ClassVar[bool] = False  # with the host's other devices

    @staticmethod
    def named(short_name: str) -> "Device":
        known = {spec.short_name: (kind, spec) for kind, spec in SPECIFICATIONS.items() if spec.short_name}
        if short_name not in known:
            raise UserError(f"There is no device {short_name}. {suggest(short_name, known)}")
        kind, spec = known[short_name]
        platform, share = ("gpu", GPU_MEMORY_SHARE) if spec.cuda_capability else ("tpu", 1)
        return Device(platform, kind, int(spec.gigabytes * 1e9 * share), spec.cuda_capability)

    @property
    def peak_tflops(self) -> float | None:
        return next((spec.tflops for name, spec in SPECIFICATIONS.items() if name in self.kind), None)

    def training_dtype(self) -> str:
        """bfloat16 where the hardware multiplies it natively; emulated, it is slower than float32."""
        return "float32" if self.cuda_capability and self.cuda_capability < 8 else "bfloat16"

    def scoring_dtype(self, trained_in: str) -> str:
        return trained_in

    def loss_chunk(self, vocab_size: int) -> int:
        """The tokens whose logits exist at once."""
        return max(self.logits_per_chunk // vocab_size, 1)

    def tile_size(self, keys: int) -> int:
        """Of blockwise attention."""
        return 512 if keys <= 2048 else 1024

    def micro_batch_rows(self, rows: int, length: int, layers_times_width: int) -> int:
        """How many of `rows` sequences to take at once, where all of them fit."""
        return rows

    def scoring_devices(self, devices: int, attention_pairs: float, length: int) -> int:
        """How many of the host's devices should score a window with that many query-key pairs."""
        return devices

    def streams(self, length: int, memory_share: float) -> bool:
        """Whether to score a window that would fit in chunks, if they take that share of its memory."""
        return False

    def call(self, compiled: Callable[..., Any], *arguments: Any, many_logits: bool = False) -> Any:
        """Run one training step, or one batch of scoring."""
        return compiled(*arguments)
