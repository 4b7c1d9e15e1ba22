"""What a sweep's config file says."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from ml_collections import ConfigDict

from gptjax.config.fields import require_field
from gptjax.errors import UserError, suggest
from gptjax.results.manifest import BASE
from gptjax.validation import Cap, Count, Seed, annotations, checked

Changes = Mapping[str, Any]  # by a field's dotted path
Where = Mapping[str, Any]  # by axis, or "stage": a value, or a list of them
_VALIDATION_FIELDS = ("train.seq_len", "train.final_eval_tokens")
_ONE_SETTING = {"train.epochs": "train.steps"}


@dataclass(frozen=True)
class Stage:
    """A fine-tune of each run of the stage `after` that `where` matches. It keeps their config, but for `changes`."""

    name: str
    changes: Changes
    where: Where = field(default_factory=dict)
    after: str = BASE


@dataclass(frozen=True)
class Evaluation:
    """Of the runs that `where` matches, in the report's section `title`. The other fields are those of `eval`."""

    title: str = "Results"
    where: Where = field(default_factory=dict)
    lengths: tuple[Count, ...] | None = None
    data: str | None = None
    protocol: Literal["fixed-targets", "nonoverlapping", "sliding"] | None = None
    stride: Count | None = None
    max_tokens: Cap | None = None
    rope_scaling: tuple[str, ...] | str | None = None
    extend: tuple[str, ...] | str | None = None
    probes: tuple[str, ...] | str | None = None
    trials: Count | None = None
    depths: Count | None = None
    seed: Seed | None = None
    chat: bool | None = None
    dtype: Literal["float32", "bfloat16"] | None = None

    def options(self) -> dict[str, Any]:
        """Those that were given, checked."""
        given = {
            name: value for name, value in vars(self).items() if name not in ("title", "where") and value is not None
        }
        return {name: checked(f"An evaluation's {name}", annotations(Evaluation)[name], given[name]) for name in given}


@dataclass(frozen=True)
class Sweep:
    axes: Mapping[str, Mapping[str, Changes]]  # for each axis, the changes of each of its named values
    stages: Sequence[Stage]
    evaluations: Sequence[Evaluation]
    baseline: str | None
    tune: str | None = None

    def __post_init__(self) -> None:
        if self.tune is not None and (self.tune not in self.axes or self.tune == "seed"):
            choices_to_tune = [axis for axis in self.axes if axis != "seed"]
            raise UserError(f"The grid has no axis {self.tune} to tune. {suggest(str(self.tune), choices_to_tune)}")
        tuned = {path for changes in self.axes.get(self.tune or "", {}).values() for path in changes}
        if unfair := sorted(path for path in tuned if path.startswith("data.") or path in _VALIDATION_FIELDS):
            raise UserError(f"{unfair[0]} cannot be tuned, since it changes what the validation loss is of.")
        choices: dict[str, list[str]] = {axis: list(values) for axis, values in self.axes.items()} | {"stage": [BASE]}
        setters: dict[str, str] = {}
        for axis, values in self.axes.items():
            for path in sorted({_ONE_SETTING.get(path, path) for changes in values.values() for path in changes}):
                if setters.setdefault(path, axis) != axis:
                    raise UserError(
                        f"The axes {setters[path]} and {axis} both set {path}, so some cells would not have the "
                        "values in their names. Set it on one axis."
                    )
        for stage in self.stages:
            if "init_from" in stage.changes:
                raise UserError(
                    f"The stage {stage.name} starts from the stage {stage.after}, so it takes no init_from."
                )
            if stage.name in choices["stage"]:
                raise UserError(f"Two stages are called {stage.name}.")
            _require_choices({**stage.where, "stage": stage.after}, choices)
            for path in stage.changes:
                require_field(path)
            choices["stage"].append(stage.name)
        for evaluation in self.evaluations:
            _require_choices(evaluation.where, choices)
            evaluation.options()


def wanted(values: Any) -> list[str]:
    """The names of the values that one entry of a `where` asks for."""
    return [str(value) for value in (values if isinstance(values, list) else [values])]


def _require_choices(where: Where, choices: Mapping[str, Sequence[str]]) -> None:
    for axis, values in where.items():
        if axis not in choices:
            raise UserError(f"The grid has no axis {axis}. {suggest(axis, choices)}")
        for value in set(wanted(values)) - set(choices[axis]):
            raise UserError(f"The sweep has no {axis} {value}. {suggest(value, choices[axis])}")


def _axis(name: str, values: Sequence | Mapping[str, Changes]) -> dict[str, Changes]:
    if isinstance(values, str) or not isinstance(values, Sequence | Mapping) or not values:
        raise UserError(f"The grid's {name} should be a list of values, or a dict of named changes, not {values!r}.")
    named = dict(values) if isinstance(values, Mapping) else {str(value): {name: value} for value in values}
    if name == "stage" or not all(isinstance(changes, Mapping) for changes in named.values()):
        raise UserError('Write a named axis as {"size": {"small": {"model.width": 64}}}, and do not call it stage.')
    for path in {path for changes in named.values() for path in changes}:
        require_field(path)
    return {str(label): changes for label, changes in named.items()}


def make_sweep(
    base: ConfigDict,
    grid: Mapping[str, Sequence | Mapping[str, Changes]],
    *,
    stages: Sequence[Stage] = (),
    evaluations: Sequence[Evaluation] = (Evaluation(),),
    baseline: str | None = None,
    tune: str | None = None,
) -> ConfigDict:
    """What a sweep's `get_config()` returns: a copy of `base`, with the rest in the field `sweep`.

    An axis of `grid` is a field's path with a list of values, or any name with a dict of named sets of changes.
    `baseline` is the label of the curve that the report compares the others with.
    `tune` is an axis whose values are tried on the first seed. Only the best goes on, for each setting of the others.
    """
    sweep = Sweep({name: _axis(name, values) for name, values in grid.items()}, stages, evaluations, baseline, tune)
    return ConfigDict(base.to_dict() | {"sweep": sweep}, type_safe=False).lock()
