"""`init_from`: the architecture, tokenizer and weights that a fine-tune starts from."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from gptjax.config.fields import identifying_fields, parse_config
from gptjax.config.schema import Config, DataConfig, ModelConfig
from gptjax.errors import UserError
from gptjax.inference.language_model import LanguageModel
from gptjax.inference.loading import is_imported, load, load_run
from gptjax.model.architecture import Architecture
from gptjax.model.weights import Weights, flat, initial_weights, nested, weight_shapes
from gptjax.position.plugins import Plugin
from gptjax.runs.directory import Run
from gptjax.system.console import log

_NOT_INHERITED = ("position", "rope_scaling", "plugins", "init", "dropout", "remat", "attention")


def inherit(config: Config, parent: ModelConfig, tokenizer: str) -> Config:
    """`config` with its parent's architecture and tokenizer. A field set against them is refused."""
    inherited = {name: value for name, value in vars(parent).items() if name not in _NOT_INHERITED}
    claims = [(f"model.{n}", getattr(config.model, n), getattr(ModelConfig, n), v) for n, v in inherited.items()]
    claims.append(("data.tokenizer", config.data.tokenizer, DataConfig.tokenizer, tokenizer))
    for path, asked, default, given in claims:
        if asked not in (default, given):
            raise UserError(f"{path}={asked!r}, but init_from={config.init_from} has {given!r}. Leave the field out.")
    model, data = dataclasses.replace(config.model, **inherited), dataclasses.replace(config.data, tokenizer=tokenizer)
    return dataclasses.replace(config, model=model, data=data)


class Origin:
    """A run that has begun remembers its origin, so it resumes even if that model has moved or gone.

    A model that is there must be the same one: `record` then holds its fingerprint, for the plan to compare.
    """

    def __init__(self, config: Config, run: Run | None, trust_code: bool) -> None:
        self._name, self._model = config.init_from, None
        remembered = run.record["origin"] if run and run.has_begun else None
        try:
            self._model = self._load(remembered and remembered["step"], trust_code, config.model.plugins)
        except UserError:
            if not (run and remembered) or remembered["has_plugins"] or run.config.init_from != config.init_from:
                raise
        source = self._model
        self.plugins = list(source.plugins) if source else []
        if run and remembered and (not source or source.fingerprint == remembered["weights"]):
            self.record, self.tokenizer = remembered, run.tokenizer()
            return
        assert source
        self.tokenizer = source.tokenizer
        self.record = {
            "step": source.step,
            "weights": source.fingerprint,
            "train_length": source.train_length,
            "context_length": max(source.history.context_length or 0, source.train_length),
            "generation": source.history.generation + 1,
            "tokenizer": source.run.config.data.tokenizer if source.run else f"hf:{self._name.removeprefix('hf:')}",
            "model": identifying_fields(source.architecture.config),  # the record is part of the run's recipe
            "has_plugins": bool(self.plugins),
        }
        if config.optimizer.keep_state:
            self.record |= self._progress(source, config)

    def _progress(self, source: LanguageModel, config: Config) -> dict[str, int]:
        """How far the optimizer and the batches have come."""
        if not (source.run and source.step):
            raise UserError(f"{self._name} is not a run, so it has no optimizer's state to keep.")
        parent, earlier = source.run.config, source.run.record["origin"] or {}
        if parent.optimizer.name != config.optimizer.name:
            raise UserError(f"To keep the state of {self._name}, set optimizer.name={parent.optimizer.name}.")
        source.run.checkpoints.verify(source.step)
        return {
            "generation": source.history.generation,
            "steps_before": earlier.get("steps_before", 0) + source.step,
            "sequences_before": earlier.get("sequences_before", 0) + source.step * parent.train.batch_size,
        }

    def require_same_weights(self, architecture: Architecture) -> None:
        if self._model and weight_shapes(self._model.architecture) != weight_shapes(architecture):
            raise UserError(
                f"This model has other weights than {self._name}, so it cannot keep that optimizer's state."
            )

    def moments(self) -> dict[str, Weights]:
        return Run(self._name).checkpoints.moments(self.record["step"])

    def _load(self, step: int | None, trust_code: bool, own: Sequence[str]) -> LanguageModel:
        """At the step that the run started from, if the parent still has it: the parent may have trained on."""
        if is_imported(self._name):
            return load(self._name)
        parent = Run(self._name)
        plugins = parent.trusted_plugins(trust_code, [Plugin.read(path) for path in own])
        return load_run(parent, plugins, "float32", step if step in parent.checkpoints.steps() else None)

    @property
    def position(self) -> str:
        return parse_config({"model": self.record["model"]}).model.position

    def inherit(self, config: Config) -> Config:
        return inherit(config, parse_config({"model": self.record["model"]}).model, self.record["tokenizer"])

    def weights(self, architecture: Architecture, seed: int) -> Weights:
        """The origin's. Parameters of a new scheme, and new rows of a position table, start fresh."""
        if not self._model:
            raise UserError(f"The run has no whole checkpoint left, and {self._name} is gone. Restore that model.")
        theirs, arrays = flat(self._model.weights), flat(initial_weights(architecture, seed))
        for path, fresh in arrays.items():
            old = theirs.get(path)
            if old is not None and old.shape == fresh.shape:
                arrays[path] = np.asarray(old, np.float32)
            elif old is not None and path == "position/learned.shared.table":
                arrays[path], rows = fresh.copy(), min(len(old), len(fresh))
                arrays[path][:rows] = old[:rows]
            else:
                log.info("%s is not in %s, and starts fresh.", path, self._name)
        self.release()
        return nested(arrays)

    def release(self) -> None:
        """Let go of the weights, which a run needs only at its first step."""
        self._model = None
