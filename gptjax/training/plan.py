"""Everything that is decided, and can be refused, before anything is compiled or written."""

import dataclasses
from dataclasses import dataclass

import jax

from gptjax import runtime
from gptjax.config.fields import FREE_TO_CHANGE, differences
from gptjax.config.schema import Config
from gptjax.data.batches import Batches
from gptjax.data.corpus import Corpus
from gptjax.data.prepare import prepare_corpus
from gptjax.data.tasks import TASKS
from gptjax.errors import UserError
from gptjax.hf.tokenizer import named_tokenizer
from gptjax.model.architecture import Architecture, UnsupportedLength
from gptjax.model.flash import with_flash
from gptjax.model.transformer import Transformer
from gptjax.model.weights import Weights, initial_weights
from gptjax.position.plugins import Plugin, scheme_classes
from gptjax.position.syntax import parse
from gptjax.runs.directory import Run
from gptjax.training.origin import Origin
from gptjax.training.step import split_batch, step_devices


@dataclass(frozen=True)
class Plan:
    config: Config  # resolved
    transformer: Transformer
    corpus: Corpus
    batches: Batches
    plugins: list[Plugin]  # those that define a scheme in use
    origin: Origin | None

    def initial_weights(self) -> Weights:
        make = self.origin.weights if self.origin else initial_weights
        return make(self.transformer.architecture, self.config.seed)


def make_plan(config: Config, run: Run, trust_code: bool) -> Plan:
    run.require_free()
    origin = Origin(config, run, trust_code) if config.init_from else None
    config = origin.inherit(config) if origin else config

    plugins = [Plugin.read(path) for path in config.model.plugins]
    classes = (scheme_classes(origin.plugins) if origin else {}) | scheme_classes(plugins)
    inherited = parse(origin.position, classes) if origin else parse("rope")
    position = config.model.position
    schemes = inherited if position == "auto" else parse(position, classes, inherit=inherited)
    in_use = {type(scheme) for scheme in schemes}
    plugins = [p for p in (origin.plugins if origin else []) + plugins if in_use & {*scheme_classes([p]).values()}]

    def build(vocab_size: int) -> Architecture:
        model = dataclasses.replace(config.model, vocab_size=config.model.vocab_size or vocab_size)
        train = config.train
        return Architecture.build(model, train.seq_len, position_range=train.positions_reached, schemes=schemes)

    _require_trainable(build(vocab_size=1), config)  # before tokenizing, which may take long
    corpus = _corpus(config, run, origin)
    architecture = build(corpus.tokenizer.vocab_size)
    if architecture.vocab_size < corpus.tokenizer.vocab_size:
        raise UserError(f"model.vocab_size must be at least the tokenizer's {corpus.tokenizer.vocab_size}.")
    _require_trainable(architecture, config)

    task = TASKS[config.data.task](corpus.tokenizer, corpus.train.ids) if config.data.task else None
    batches, train = Batches(corpus.train, config.train, config.seed, task, config.data.task_share), config.train
    steps = max(round(train.epochs * batches.windows_per_epoch / train.batch_size), 1) if train.epochs else train.steps
    automatic_dtype = run.config.train.dtype if run.exists else runtime.fastest_dtype()
    train = dataclasses.replace(train, steps=steps, dtype=automatic_dtype if train.dtype == "auto" else train.dtype)  # type: ignore[arg-type]
    config = dataclasses.replace(config, model=architecture.config, train=train)
    transformer = with_flash(
        Transformer(architecture, train.dtype), train.positions_reached, packed=train.within_documents
    )
    return Plan(config, transformer, corpus, batches, plugins, origin)


def _corpus(config: Config, run: Run, origin: Origin | None) -> Corpus:
    if origin:
        return prepare_corpus(config.data, origin.tokenizer)
    begun = run.has_begun and run.config.data.tokenizer == config.data.tokenizer
    if begun and config.data.tokenizer.startswith("hf:"):
        return prepare_corpus(config.data, run.tokenizer())
    corpus = prepare_corpus(config.data, named_tokenizer(config.data.tokenizer))
    # BPE trained again, under another version of its library, need not give the run's vocabulary.
    if begun and config.data.tokenizer == "bpe" and corpus.tokenizer.state() != run.tokenizer().state():
        return prepare_corpus(config.data, run.tokenizer())
    return corpus


def _require_trainable(architecture: Architecture, config: Config) -> None:
    model, train = architecture.config, config.train
    try:
        architecture.require_length(train.positions_reached)
    except UnsupportedLength as error:
        raise UserError(f"{error} Lower train.seq_len, or give it more: learned(size=…) or (stretch=…).") from None

    devices = len(step_devices(train.batch_size, train.accumulation))
    passes, rows = split_batch(config, devices)
    tokens = rows * train.seq_len
    batch = 8 * passes * tokens  # an id and a weight for each token
    per_token = architecture.mlp_width + 6 * model.width
    per_token += model.heads * train.seq_len * (model.attention == "dense")
    activations = 2 * tokens * (per_token * (1 if model.remat else model.layers) + model.layers * model.width)
    # Weights, gradients and the optimizer's moments, in float32.
    state = 4 * architecture.matrix_weights * (4 if config.optimizer.name == "adamw" else 3)
    sharing = min(devices, jax.local_device_count()) if jax.default_backend() == "cpu" else 1
    runtime.require_memory(
        sharing * (state + activations + batch),
        f"Training {architecture.matrix_weights / 1e6:,.1f}M weights on {train.batch_size} × {train.seq_len} tokens",
        "Choose a smaller model, batch or length, or set train.accumulation or model.remat.",
    )


def require_same_run(plan: Plan, run: Run) -> None:
    """Refuse to go on with a run under another config, corpus or scheme."""
    changed = {path: pair for path, pair in differences(run.config, plan.config).items() if path not in FREE_TO_CHANGE}
    lines = [f"  {path}: {old!r} → {new!r}" for path, (old, new) in changed.items()]
    if run.record["corpus"]["fingerprint"] != plan.corpus.fingerprint and not any("data." in path for path in changed):
        old, new = run.config.data.source, plan.config.data.source
        lines.append(f"  data.source: the corpus has changed ({old if old == new else f'{old} → {new}'})")
    origins = [record and record["weights"] for record in (run.record["origin"], plan.origin and plan.origin.record)]
    if origins[0] != origins[1] and run.has_begun:
        lines.append(f"  init_from: {plan.config.init_from!r} is not the model that the run started from")
    if [plugin.meaning() for plugin in run.plugins()] != [plugin.meaning() for plugin in plan.plugins]:
        lines.append(f"  model.plugins: the code differs from that saved in {run.path / 'plugins'}")
    if lines:
        raise UserError(
            "\n".join([f"{run.path} holds a different run:", *lines, "Undo that, or choose another --workdir."])
        )
