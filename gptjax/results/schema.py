"""The shape of `results.json`, as far as reading it back relies on."""

from pathlib import Path
from typing import Annotated, Any, Literal, NotRequired

import pydantic
from typing_extensions import TypedDict

from gptjax.system.folders import read_json
from gptjax.validation import Cap, Count, Finite, Natural, Probability

FORMAT = 1
Results = dict[str, Any]
_Amount = Annotated[int, pydantic.Field(ge=0, lt=2**63)]
_Failure = Literal["unsupported", "too_short", "out_of_memory"]
# The fields of a loss row, and of a probe row, that are null unless its status is `ok`.
FIGURES = (
    *("tokens", "loss", "loss_low", "loss_high", "perplexity", "bits_per_byte", "share_past_train_length"),
    *("change", "change_low", "change_high", "block_nats", "block_tokens", "block_bytes"),
)
PROBE_FIGURES = (
    *("value", "value_low", "value_high", "answers", "answer_gain", "answer_gain_low", "answer_gain_high"),
    *("distance", "loss_seen", "loss_unseen", "distinct_trials"),
)


class _KeyModel(TypedDict):
    model: str
    id: str
    long: Count
    short: Count


class _Settings(TypedDict):
    data: str
    fingerprint: str
    dtype: str
    protocol: str
    stride: Count | str | None
    max_tokens: Cap | None
    targets: Count | None
    anchors: list[list[_Amount]] | None
    trials: Count
    depths: Count
    seed: _Amount
    chat: NotRequired[bool]
    probe_files: NotRequired[dict[str, str]]
    key_model: NotRequired[_KeyModel]


class _OfModel(TypedDict):
    model: str
    id: NotRequired[str]
    step: Natural | None
    scheme: str
    extension: str | None
    train_length: Count


class _Facts(_OfModel):
    recipe: str
    seed: _Amount | None
    corpus: str | None
    task: str | None
    tokenizer: str
    tokens_per_second: Finite | None
    weights: NotRequired[_Amount]
    flops_per_token: NotRequired[Finite]
    cache_bytes_per_token: _Amount
    cache_fixed_bytes: _Amount
    cache_tokens: _Amount | None
    device: str
    device_bytes: _Amount
    scheme_faults: NotRequired[list[str]]


class _Row(_OfModel):
    length: Count
    protocol: str
    reason: str | None


class _UnscoredRow(_Row):
    status: _Failure
    tokens: None
    loss: None


class _ScoredRow(_Row):
    status: Literal["ok"]
    tokens: Cap
    loss: Finite
    loss_low: Finite | None
    loss_high: Finite | None
    bits_per_byte: Finite | None
    block_nats: list[Finite]
    block_tokens: Annotated[list[Cap], pydantic.Field(min_length=1, max_length=2**10)]


class _Bin(TypedDict):
    end: Count
    loss: Finite
    loss_low: NotRequired[Finite | None]
    loss_high: NotRequired[Finite | None]


class _Positions(_OfModel):
    bins: list[_Bin]


class _Transcript(TypedDict):
    question: str
    expected: str
    answer: str
    score: Probability


class _ProbeRow(_OfModel):
    length: Count
    probe: str
    depth: Probability | None
    trials: Count
    reason: str | None
    distance: Natural | None
    distinct_trials: NotRequired[Count | None]
    answer_gain: NotRequired[Finite | None]
    answer_gain_low: NotRequired[Finite | None]
    answer_gain_high: NotRequired[Finite | None]
    ruler_task: NotRequired[str]
    transcripts: NotRequired[list[_Transcript]]


class _UnscoredProbeRow(_ProbeRow):
    status: _Failure


class _ScoredProbeRow(_ProbeRow):
    status: Literal["ok"]
    value: Finite
    value_low: Finite | None


class _Example(TypedDict):
    prompt: str
    answer: str


class _Results(TypedDict):
    format: int
    settings: _Settings
    models: Annotated[list[_Facts], pydantic.Field(min_length=1)]
    rows: list[Annotated[_ScoredRow | _UnscoredRow, pydantic.Field(discriminator="status")]]
    positions: list[_Positions]
    probes: list[Annotated[_ScoredProbeRow | _UnscoredProbeRow, pydantic.Field(discriminator="status")]]
    examples: dict[str, _Example]


def _agrees_with_itself(results: Results) -> Results:
    rows, probes = ([row for row in results[part] if row["status"] == "ok"] for part in ("rows", "probes"))
    tokenizers = {model["tokenizer"] for model in results["models"]}
    faults = {
        "a row's blocks differ in number": any(len(row["block_nats"]) != len(row["block_tokens"]) for row in rows),
        "rows have different blocks": len({len(row["block_tokens"]) for row in rows}) > len(tokenizers),
        "an interval has one end": any((row["loss_low"] is None) != (row["loss_high"] is None) for row in rows),
        "a repeat has no distance": any(row["probe"] == "repeat" and not row["distance"] for row in probes),
        "a cache has no size": any(m["cache_bytes_per_token"] and m["cache_tokens"] is None for m in results["models"]),
    }
    for fault in filter(faults.get, faults):
        raise ValueError(fault)
    return results


_Stored = Annotated[_Results, pydantic.AfterValidator(_agrees_with_itself)]


def read_results(path: Path) -> Results:
    return read_json(path, _Stored, FORMAT)
