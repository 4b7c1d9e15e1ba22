"""`plan`: the cost of a run, or of every cell of a sweep."""

import heapq
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from gptjax.config.fields import parse_config
from gptjax.config.overrides import apply_overrides
from gptjax.config.schema import STDLIB, Config
from gptjax.devices.device import Device
from gptjax.devices.mesh import Cluster
from gptjax.errors import UserError
from gptjax.sweep.cells import Cell, expand_sweep
from gptjax.sweep.workers import worker_count
from gptjax.training.forecast import Parent, described_model, forecast
from gptjax.validation import Few, Share, checked

_PER_HOST = {"gpu": 8, "tpu": 4}  # in a job with more than eight devices


def named_cluster(text: str) -> Cluster:
    """Such as `h100:8`."""
    if not (match := re.fullmatch(r"([^:]+)(?::(\d{1,9}))?", text.strip().lower())):
        raise UserError(f"Write --device as KIND or KIND:N, such as h100:8, not {text!r}.")
    device, count = Device.named(match[1]), checked("The number of devices", Few, int(match[2] or 1))
    return Cluster(device, count, count if count <= 8 else _PER_HOST[device.platform])


def _without_corpus(fields: Mapping[str, Any]) -> Config:
    return parse_config({**fields, "data.source": fields.get("data.source") or STDLIB})


def plan(
    config: ConfigDict | Mapping,
    overrides: Mapping[str, Any],
    device: str | None = None,
    utilisation: float | None = None,
    workers: int | None = None,
    trust_code: bool = False,
) -> dict[str, Any]:
    cluster = named_cluster(device) if device else Cluster.present()
    utilisation = checked("utilisation", Share | None, utilisation)
    if "sweep" not in config:
        if workers:
            raise UserError("--workers has no effect unless the config is a sweep.")
        parsed = _without_corpus(apply_overrides(config, overrides))
        return forecast(described_model(parsed, None, trust_code)[0], parsed, cluster, utilisation)

    chains, parents = expand_sweep(config, Path(), overrides).foreseen(), dict[Cell | None, Parent]()
    described = {}
    for cell in (cell for chain in chains for cell in chain):
        parsed = _without_corpus(cell.config)
        architecture, parents[cell] = described_model(parsed, parents.get(cell.parent), trust_code)
        described[cell] = architecture, parsed
    workers = worker_count(cluster, len(chains), described.values(), workers)
    share = cluster.shared_among(workers)
    cells = {cell: {"name": cell.name} | forecast(*described[cell], share, utilisation) for cell in described}

    def total(key: str, among: Any = cells) -> Any:
        return None if any(cells[cell][key] is None for cell in among) else sum(cells[cell][key] for cell in among)

    busy_until = [0.0] * workers
    for chain in chains:  # each goes to the worker that is free first
        heapq.heapreplace(busy_until, busy_until[0] + (total("hours", chain) or 0))
    largest = max(cells.values(), key=lambda cell: cell["bytes_per_device"])
    return {
        **{"tokens": total("tokens"), "flops": total("flops"), "hours": total("hours") and max(busy_until)},
        **{"device": cluster.device.kind, "devices": cluster.count, "workers": workers},
        **{key: largest[key] for key in ("bytes_per_device", "attention")},
        **{"fits": all(cell["fits"] for cell in cells.values()), "cells": list(cells.values())},
    }
