"""Everything that is decided, and can be refused, before anything is compiled or written."""

import contextlib
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from gptjax.config.fields import FREE_TO_CHANGE, ROUNDING_ONLY, differences
from gptjax.config.schema import Config
from gptjax.conformance.vetting import require_effect
from gptjax.data.batches import Batches
from gptjax.data.corpus import Corpus, RunningText
from gptjax.data.prepare import prepare_corpus
from gptjax.data.tasks.catalogue import parse_task
from gptjax.devices import local
from gptjax.devices.device import Device
from gptjax.devices.mesh import Cluster
from gptjax.errors import UserError
from gptjax.hf.tokenizer import named_tokenizer
from gptjax.inference.language_model import LanguageModel
from gptjax.inference.memory import TOLERANCE
from gptjax.inference.placement import transformer_for
from gptjax.model.architecture import Architecture, UnsupportedLength
from gptjax.model.transformer import Transformer
from gptjax.model.weights import Weights, initial_weights
from gptjax.position.base import Scheme
from gptjax.position.plugins import Plugin, scheme_classes
from gptjax.position.syntax import parse
from gptjax.runs.directory import Run
from gptjax.training.memory import ADVICE, split_batch, step_bytes
from gptjax.training.origin import Origin


class DifferentRun(UserError):
    """A folder holds a run of another config, corpus, scheme or origin."""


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

    def model(self, weights: Weights) -> LanguageModel:
        architecture, dtype = self.transformer.architecture, self.transformer.dtype
        return LanguageModel("", architecture, weights, lambda: self.corpus.tokenizer, dtype, plugins=self.plugins)


def resolve_schemes(
    config: Config, parent_position: str = "rope", parent_plugins: Sequence[Plugin] = ()
) -> tuple[tuple[Scheme, ...], list[Plugin]]:
    """The schemes, and the plug-ins that define them. A fine-tune inherits those of its parent."""
    plugins = list(dict.fromkeys([*parent_plugins, *map(Plugin.read, config.model.plugins)]))
    classes = scheme_classes(parent_plugins) | scheme_classes(plugins[len(parent_plugins) :])
    inherited = parse(parent_position, classes)
    position = config.model.position
    schemes = inherited if position == "auto" else parse(position, classes, inherit=inherited)
    architecture = build_architecture(config, schemes, vocab_size=1)
    try:
        architecture.require_length(config.train.positions_reached)
    except UnsupportedLength as error:
        raise UserError(f"{error} Lower train.seq_len, or give it more: learned(size=…) or (stretch=…).") from None
    if config.model.rope_scaling:
        unscaled = dataclasses.replace(config, model=dataclasses.replace(config.model, rope_scaling=""))
        require_effect(build_architecture(unscaled, schemes, vocab_size=1), architecture, config.model.rope_scaling)
    in_use = {type(scheme) for scheme in schemes}
    return schemes, [plugin for plugin in plugins if in_use & {*scheme_classes([plugin]).values()}]


def build_architecture(config: Config, schemes: Sequence[Scheme], vocab_size: int) -> Architecture:
    model, train = dataclasses.replace(config.model, vocab_size=config.model.vocab_size or vocab_size), config.train
    return Architecture.build(model, train.seq_len, position_range=train.positions_reached, schemes=schemes)


def foresee(config: Config, origin: Origin | None = None) -> tuple[tuple[Scheme, ...], list[Plugin]]:
    """The schemes and plug-ins. What can be refused without a corpus is refused here."""
    schemes, plugins = resolve_schemes(config, origin.position, origin.plugins) if origin else resolve_schemes(config)
    _trainable(build_architecture(config, schemes, vocab_size=1), config)
    if config.data.task:
        parse_task(config.data.task)
    return schemes, plugins


def make_plan(config: Config, run: Run, trust_code: bool) -> Plan:
    run.require_free()
    origin = Origin(config, run, trust_code) if config.init_from else None
    config = origin.inherit(config) if origin else config
    schemes, plugins = foresee(config, origin)  # before tokenizing, which may take long
    corpus = _corpus(config, run, origin)
    architecture = build_architecture(config, schemes, corpus.tokenizer.vocab_size)
    tokenizer = corpus.tokenizer  # a special token that no text gives, such as Gemma's image, needs no row
    if architecture.vocab_size <= max(tokenizer.byte_lengths.nonzero()[0][-1], tokenizer.eos_id, *tokenizer.opening):
        raise UserError(
            f"The tokenizer has {corpus.tokenizer.vocab_size:,} tokens, and the embedding (model.vocab_size) has rows "
            f"for only {architecture.vocab_size:,}."
        )

    task = parse_task(config.data.task)(corpus.tokenizer, RunningText(corpus.train)) if config.data.task else None
    if origin and config.optimizer.keep_state:
        origin.require_same_weights(architecture)
    record, train = origin.record if origin else {}, config.train
    stream = record.get("generation", 0), record.get("sequences_before", 0)
    batches = Batches(corpus.train, train, config.seed, task, config.data.task_share, *stream, config.data.task_weight)
    steps = max(round(train.epochs * batches.windows_per_epoch / train.batch_size), 1) if train.epochs else train.steps
    if train.epochs and run.has_begun and run.config.train.epochs == train.epochs:
        steps = run.config.train.steps  # its schedule is under way
    automatic_dtype = run.config.train.dtype if run.exists else local.device().training_dtype()
    train = dataclasses.replace(train, steps=steps, dtype=automatic_dtype if train.dtype == "auto" else train.dtype)  # type: ignore[arg-type]
    config = dataclasses.replace(config, model=architecture.config, train=train)
    return Plan(config, _trainable(architecture, config), corpus, batches, plugins, origin)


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


def training_transformer(device: Device, architecture: Architecture, config: Config) -> Transformer:
    train = config.train
    dtype = device.training_dtype() if train.dtype == "auto" else train.dtype
    use = {"positions": train.positions_reached, "packed": train.within_documents, "training": True}
    return transformer_for(device, architecture, dtype, **use)


def _trainable(architecture: Architecture, config: Config) -> Transformer:
    """The transformer that trains, unless it lacks a kernel or memory."""
    transformer, train = training_transformer(local.device(), architecture, config), config.train
    split = split_batch(transformer, config, Cluster.present())
    job = f"Training {architecture.least_weights / 1e6:,.1f}M weights on {train.batch_size} × {train.seq_len} tokens"
    local.require_memory((1 - TOLERANCE) * split.cluster.sharing * step_bytes(transformer, config, split), job, ADVICE)
    return transformer


def require_same_run(plan: Plan, run: Run) -> None:
    """Refuse to go on with a run under another config, corpus or scheme."""
    free = {*FREE_TO_CHANGE, *ROUNDING_ONLY}
    changed = {path: pair for path, pair in differences(run.config, plan.config).items() if path not in free}
    with contextlib.suppress(UserError):  # a scheme may have gained a field since the run spelt it out
        stored = parse(run.config.model.position, scheme_classes(plan.plugins))
        if stored == plan.transformer.architecture.position.schemes:
            changed.pop("model.position", None)
    lines = [f"  {path}: {old!r} → {new!r}" for path, (old, new) in changed.items()]
    if run.record["corpus"]["fingerprint"] != plan.corpus.fingerprint and not any("data." in path for path in changed):
        old, new = run.config.data.source, plan.config.data.source
        lines.append(f"  data.source: the corpus has changed ({old if old == new else f'{old} → {new}'})")
    origins = [record and record["weights"] for record in (run.record["origin"], plan.origin and plan.origin.record)]
    if origins[0] != origins[1] and run.has_begun:
        lines.append(
            f"  init_from: {plan.config.init_from!r} is not the model that the run started from "
            "(to resume all the same, move that model away)"
        )
    if [plugin.meaning() for plugin in run.plugins()] != [plugin.meaning() for plugin in plan.plugins]:
        lines.append(f"  model.plugins: the code differs from that saved in {run.path / 'plugins'}")
    if lines:
        raise DifferentRun(
            "\n".join([f"{run.path} holds a different run:", *lines, "Undo that, or choose another --workdir."])
        )
