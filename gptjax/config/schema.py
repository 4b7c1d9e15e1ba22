"""The only list of config fields and their defaults."""

from dataclasses import dataclass, field
from typing import Any, Literal

from gptjax.errors import UserError
from gptjax.validation import (
    Cap,
    Count,
    Few,
    Natural,
    NonNegative,
    Positive,
    Probability,
    Rate,
    Seed,
    Share,
    Size,
    check_fields,
)

STDLIB = "python-stdlib"


def _field(default: Any, doc: str) -> Any:
    return field(default=default, metadata={"doc": doc})


def _require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


@dataclass(frozen=True)
class DataConfig:
    source: str = _field(STDLIB, "A file, folder, glob or URL, or `task:NAME`. Default: Python's standard library.")
    validation_source: str = _field("", "A source to validate on, in place of a share of `source`.")
    validation_fraction: Rate = _field(0.05, "The share held out: whole documents, or the tail of the only one.")
    tokenizer: str = _field("byte", "`byte`, `char`, `bpe`, or `hf:NAME` (a hub name or a local folder).")
    bpe_size: Size = _field(4096, "The vocabulary size of `bpe`.")
    encoding: str = _field("utf-8", "The encoding of text, CSV and JSON files.")
    text_field: str = _field("text", "The field of a record, or column of a table, that holds its text.")
    prompt_field: str = _field("", "A field that goes before `text_field` and takes no loss.")
    delimiter: str = _field("", "A regular expression. Each line that it matches starts a new document.")
    token_type: Literal["auto", "uint16", "uint32", "int64"] = _field("auto", "Of the ids in a `.bin` with no header.")
    task: str | None = _field(
        None, "A task to train on, such as `mqar(pairs=4)`. `source=task:NAME` is short for it on the default corpus."
    )
    task_share: Share = _field(1.0, "The share of the sequences that are the task's. The others are text.")
    task_weight: Positive = _field(1.0, "In the loss, of a token of the task's answers. A token of text weighs 1.")

    def __post_init__(self) -> None:
        if isinstance(self.source, str) and self.source.startswith("task:"):
            task = self.source.removeprefix("task:")
            _require(self.task in (None, task), f"data.source names the task {task}, but data.task is {self.task}.")
            object.__setattr__(self, "task", task)
            object.__setattr__(self, "source", STDLIB)
        check_fields(self, "data.")
        _require(self.task or self.task_share == 1, "data.task_share has no effect without data.task.")
        _require(self.task_share < 1 or self.task_weight == 1, "data.task_weight needs a data.task_share below 1.")
        _require(self.source, "This config needs a corpus: add --config.data.source=PATH.")
        _require(
            self.tokenizer in ("byte", "char", "bpe") or self.tokenizer.startswith("hf:"),
            f"data.tokenizer should be byte, char, bpe or hf:NAME, not {self.tokenizer!r}.",
        )
        _require(
            self.tokenizer == "bpe" or self.bpe_size == DataConfig.bpe_size,
            "data.bpe_size has no effect unless data.tokenizer is bpe.",
        )
        _require(self.bpe_size > 257, "data.bpe_size must exceed 257: the bytes and the end token.")
        _require(
            self.validation_fraction or self.validation_source,
            "data.validation_fraction must be above 0, unless data.validation_source is given.",
        )

    @property
    def task_alone(self) -> bool:
        return bool(self.task) and self.task_share == 1


@dataclass(frozen=True)
class ModelConfig:
    position: str = _field("auto", "The position scheme. `auto` is `rope`, or that of `init_from`.")
    rope_scaling: str = _field("", "A scaling such as `yarn:4`, laid on every `rope` in `position`.")
    plugins: tuple[str, ...] = _field((), "Python files that define position schemes.")
    layers: Few = _field(4, "Transformer blocks.")
    heads: Few = _field(4, "Attention heads.")
    kv_heads: Few | None = _field(None, "Key-value heads, shared by groups of heads. Default: `heads`.")
    width: Size = _field(128, "The size of the residual stream.")
    head_size: Size | None = _field(None, "Default: `width / heads`.")
    mlp_width: Size | None = _field(None, "Default: 4 × `width`, or about 8/3 × for `swiglu` and `geglu`.")
    vocab_size: Size | None = _field(None, "Rows of the embedding. Default: the tokenizer's size.")
    norm: Literal["rms", "layer"] = _field("rms", "RMSNorm or LayerNorm.")
    norm_epsilon: Positive = _field(1e-5, "Added to the variance in every norm.")
    activation: Literal["relu2", "gelu", "gelu_exact", "swiglu", "geglu"] = _field(
        "relu2", "`relu2` is squared ReLU; `gelu` is GPT-2's tanh form, and `geglu` gates with it."
    )
    qk_norm: bool = _field(True, "RMSNorm on each head's queries and keys.")
    biases: tuple[Literal["qkv", "out", "mlp", "norm"], ...] = _field(
        (), "The layers with a bias: attention's input and output, the MLP, the norms."
    )
    tie_head: bool = _field(False, "Use the token embedding as the LM head.")
    parallel_residual: bool = _field(False, "Attention and MLP read the same input, as in GPT-NeoX.")
    embedding_norm: bool = _field(False, "A norm after the embedding, as in BLOOM.")
    scale_embedding: bool = _field(False, "Multiply the embedding, but not a tied head, by √`width`, as in Gemma.")
    output_norms: bool = _field(False, "Norms on the outputs of attention and the MLP too, as in Gemma.")
    init: Literal["zero_output", "gpt2"] = _field(
        "zero_output", "Blocks that start as the identity, or GPT-2's normal(0.02)."
    )
    dropout: Rate = _field(0.0, "On the embedding and on each block's two outputs.")
    remat: bool = _field(False, "Recompute each block in the backward pass, to save memory.")
    attention: Literal["auto", "dense", "banded", "blockwise", "cudnn", "splash"] = _field(
        "auto", "The attention kernel."
    )

    def __post_init__(self) -> None:
        check_fields(self, "model.")
        object.__setattr__(self, "biases", tuple(sorted(set(self.biases))))
        _require(
            self.head_size or self.width % self.heads == 0,
            f"model.width ({self.width}) must be a multiple of model.heads ({self.heads}).",
        )
        _require(
            self.heads % (self.kv_heads or 1) == 0,
            f"model.heads ({self.heads}) must be a multiple of model.kv_heads ({self.kv_heads}).",
        )

    @property
    def has_gated_mlp(self) -> bool:
        return self.activation in ("swiglu", "geglu")


@dataclass(frozen=True)
class OptimizerConfig:
    name: Literal["muon", "adamw"] = _field("muon", "Muon updates the blocks' matrices, and AdamW the rest.")
    learning_rate: Positive = _field(8e-3, "The peak rate. Muon's updates are scaled to match AdamW's.")
    schedule: Literal["linear", "cosine"] = _field("linear", "The shape of the decay.")
    warmup_fraction: Rate = _field(0.05, "The share of the steps over which the rate rises.")
    final_fraction: Probability = _field(0.0, "The last rate, as a share of the peak.")
    weight_decay: NonNegative = _field(0.1, "On the blocks' matrices.")
    beta1: Rate = _field(0.9, "Momentum, in AdamW and Muon.")
    beta2: Rate = _field(0.99, "The decay of AdamW's second moment.")
    clip_norm: NonNegative = _field(1.0, "The largest global gradient norm. 0 turns clipping off.")
    keep_state: bool = _field(
        False, "Go on from the optimizer's state of the run `init_from`, and from its next batch."
    )

    def __post_init__(self) -> None:
        check_fields(self, "optimizer.")


@dataclass(frozen=True)
class TrainConfig:
    seq_len: Count = _field(128, "The training length, in tokens.")
    batch_size: Count = _field(16, "Sequences in a step, over all devices and hosts.")
    accumulation: Count | None = _field(None, "Micro-batches of a step. Default: as many as suit the device's memory.")
    steps: Count = _field(1000, "Optimizer steps.")
    epochs: Positive | None = _field(None, "Passes over the training split. If set, it determines `steps`.")
    dtype: Literal["auto", "float32", "bfloat16"] = _field(
        "auto", "Of the operands of matrix products. `auto` is bfloat16 where the device has it."
    )
    positions: Literal["sequential", "offset", "subset"] = _field(
        "sequential", "0, 1, 2, …; the same from a random offset; or a sorted random subset."
    )
    position_range: Count | None = _field(None, "Random positions lie below this. Default: 4 × `seq_len`.")
    within_documents: bool = _field(False, "Attention stays within a document, and positions restart.")
    log_every: Cap = _field(25, "Steps between lines of metrics.")
    eval_every: Cap = _field(250, "Steps between validations and samples.")
    checkpoint_every: Cap = _field(500, "Steps between checkpoints. A new best loss is saved too.")
    keep_checkpoints: Cap = _field(2, "How many of the newest checkpoints stay, beside the best.")
    eval_tokens: Cap = _field(16_384, "Targets of each validation during training.")
    final_eval_tokens: Cap = _field(1_048_576, "The cap on the targets of the last validation.")
    sample_tokens: Natural = _field(200, "The length of the samples. 0 turns them off.")
    peak_tflops: Positive | None = _field(None, "Of one device, for MFU. Known for A100, H100, H200 and TPUs.")
    profile_steps: Natural = _field(0, "Write a profiler trace of this many steps to `tensorboard/`.")

    def __post_init__(self) -> None:
        check_fields(self, "train.")
        _require(
            (self.accumulation or 1) <= self.batch_size,
            f"train.accumulation ({self.accumulation}) splits train.batch_size ({self.batch_size}) into "
            "micro-batches, so it cannot be larger.",
        )
        _require((self.epochs or 0) <= 2**30, f"train.epochs should be at most {2**30}, not {self.epochs}.")
        if self.position_range:
            _require(self.positions != "sequential", "train.position_range needs random train.positions.")
            _require(self.position_range > self.seq_len, "train.position_range must exceed train.seq_len.")

    @property
    def positions_reached(self) -> int:
        return self.seq_len if self.positions == "sequential" else self.position_range or 4 * self.seq_len


@dataclass(frozen=True)
class Config:
    seed: Seed = _field(0, "Of the initial weights, the batches and dropout.")
    init_from: str = _field("", "A MODEL whose weights, architecture and tokenizer the run starts from.")
    data: DataConfig = DataConfig()
    model: ModelConfig = ModelConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    train: TrainConfig = TrainConfig()

    def __post_init__(self) -> None:
        check_fields(self)
        _require(self.init_from or not self.optimizer.keep_state, "optimizer.keep_state needs a run as init_from.")
        _require(not (self.train.epochs and self.data.task_alone), "A task has no epochs. Give train.steps.")
