"""Between ConfigDicts, dotted paths and the dataclasses."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from gptjax.config.schema import Config, ModelConfig
from gptjax.errors import UserError, suggest
from gptjax.validation import annotations

SECTIONS: dict[str, Any] = {name: kind for name, kind in annotations(Config).items() if dataclasses.is_dataclass(kind)}
FIELD_TYPES = {name: kind for name, kind in annotations(Config).items() if name not in SECTIONS} | {
    f"{section}.{name}": kind for section in SECTIONS for name, kind in annotations(SECTIONS[section]).items()
}
# These cannot change what a run learns.
FREE_TO_CHANGE = {
    *("train.log_every", "train.eval_every", "train.checkpoint_every", "train.keep_checkpoints"),
    *("train.sample_tokens", "train.peak_tflops", "train.profile_steps"),
    # Paths, and how to read them. What they lead to is compared instead.
    *("init_from", "data.source", "data.validation_source", "data.encoding", "data.token_type", "model.plugins"),
}
# These trade memory for time, and change only the rounding. A recipe has these values in their place.
ROUNDING_ONLY = {"model.remat": False, "model.attention": "auto", "train.accumulation": 1}
# Stored results have digests that were made without these fields, so at its default each is left out of a digest.
# A new field of the model belongs here, with a default that changes nothing.
_LATER_FIELDS = {
    "model.scale_embedding": False,
    "model.output_norms": False,
    "optimizer.keep_state": False,
    "data.task_weight": 1.0,
}


def default_config() -> ConfigDict:
    """The locked config that every config file starts from."""
    # ConfigDict's own type checks both miss errors and refuse 1e3; `parse_config` checks in their place.
    return ConfigDict(dataclasses.asdict(Config()), type_safe=False).lock()


def flatten(config: Config | ConfigDict | Mapping) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in (dataclasses.asdict(config) if isinstance(config, Config) else config).items():
        if isinstance(value, ConfigDict | Mapping):
            flat |= {f"{name}.{path}": inner for path, inner in flatten(value).items()}
        else:
            flat[name] = value
    return flat


def require_field(path: str) -> None:
    if path == "sweep":
        raise UserError("This config is a sweep. Run it with `gptjax sweep`.")
    if path not in FIELD_TYPES:
        misplaced = [known for known in FIELD_TYPES if known.endswith("." + path.rpartition(".")[2])]
        advice = f"Did you mean {misplaced[0]}?" if misplaced else suggest(path, FIELD_TYPES)
        raise UserError(f"The config has no field {path}. {advice}")


def parse_config(config: Config | ConfigDict | Mapping) -> Config:
    """Check keys, types, ranges and the rules between fields. Missing fields take their defaults."""
    groups: dict[str, dict] = {section: {} for section in ["", *SECTIONS]}
    for path, value in flatten(config).items():
        require_field(path)
        section, _, name = path.rpartition(".")
        groups[section][name] = value
    return Config(**groups[""], **{section: kind(**groups[section]) for section, kind in SECTIONS.items()})


def differences(old: Config, new: Config) -> dict[str, tuple[Any, Any]]:
    before, after = flatten(old), flatten(new)
    return {path: (before[path], after[path]) for path in before if before[path] != after[path]}


def _counts(path: str, value: Any) -> bool:
    return (path, value) not in _LATER_FIELDS.items()


def identifying_fields(model: ModelConfig) -> dict[str, Any]:
    """What a digest takes of a model's config. `parse_config` fills in the rest."""
    return {name: value for name, value in dataclasses.asdict(model).items() if _counts(f"model.{name}", value)}


def recipe(config: Config) -> dict[str, Any]:
    """What runs have in common if they differ in the seed alone."""
    fields, ignored = flatten(config) | ROUNDING_ONLY, {"seed", *FREE_TO_CHANGE}
    return {path: value for path, value in fields.items() if path not in ignored and _counts(path, value)}
