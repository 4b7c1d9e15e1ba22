"""A section's findings in plain sentences. None says more than the worst seed supports."""

import collections
import itertools
import statistics
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from gptjax.data.tasks.words import listed
from gptjax.results.entries import Entry, Group, lengths_of, probes_of
from gptjax.results.statistics import paired_change
from gptjax.results.verdict import ENOUGH_SAMPLES, NOT_LEARNT, Limit, probe_limit, stable_length, useful_length

MOST_NAMES = 6


def findings(groups: Sequence[Group]) -> list[str]:
    sentences = list(_loss_findings(groups)) if lengths_of(groups) else []
    for probe in probes_of(groups):
        limits = _worst([group for group in groups if group.probe(probe)], partial(probe_limit, probe=probe))
        opening = {"repeat": "An earlier copy of a span helps", "ruler": "RULER's mean holds"}
        if reaches := _reaches(limits):
            sentences.append(f"{opening.get(probe, f'Retrieval under {probe} holds')} {reaches}.")
        if untaught := [group for group, limit in limits if limit == NOT_LEARNT]:
            seeds = " in at least one seed" * any(len(group.entries) > 1 for group in untaught)
            sentences.append(f"{probe} fails even inside the training length{seeds} for {_names(untaught)}.")
    return sentences or ["There is too little data for any verdict."]


def _loss_findings(groups: Sequence[Group]) -> Iterator[str]:
    if reaches := _reaches(_worst(groups, stable_length)):
        yield f"The loss is stable {reaches}."
    useful = [(g, limit) for g, limit in _worst(groups, useful_length) if limit.length]
    useful = [(group, limit) for group, limit in useful if group.scored_at(group.facts["train_length"])]
    if gaining := [(g, x) for g, x in useful if x.kind != "at most" and (x.length or 0) > g.facts["train_length"]]:
        yield f"Context past the training length lowers the loss: {_reaches(gaining)}."
    elif any(lengths_of([group])[-1] > group.facts["train_length"] for group, _ in useful):
        yield "No model is shown to gain from context past its training length."
    length = lengths_of(groups)[-1]
    scored = [group for group in groups if len(group.scored_at(length)) == len(group.entries)]
    if len(scored) > 1 and all(group.pairs_with(scored[0]) for group in scored):
        best = min(scored, key=lambda group: statistics.mean(row["loss"] for row in group.scored_at(length)))
        beaten = [group for group in scored if group is not best and is_better(best, group, length)]
        close = [group for group in scored if group is not best and group not in beaten]
        verdicts = {"is better than": beaten, "is not shown to be better than": close}
        clauses = [f"{verdict} {_names(others)}" for verdict, others in verdicts.items() if others]
        caveat = " That rests on one seed." * bool(beaten and min(len(g.entries) for g in (best, *beaten)) == 1)
        yield f"At {length:,} tokens, {best.label} has the lowest loss. It {', and '.join(clauses)}.{caveat}"


def is_better(group: Group, other: Group, length: int) -> bool:
    """The paired interval excludes zero, and every seed agrees: against the same seed, or else against all."""
    ours, theirs = ({entry.facts["seed"]: entry.rows[length] for entry in g.entries} for g in (group, other))
    seeds = zip(ours, ours, strict=True) if ours.keys() == theirs.keys() else itertools.product(ours, theirs)
    if len(next(iter(ours.values()))["block_tokens"]) < ENOUGH_SAMPLES:
        return False
    is_clear = paired_change([*ours.values()], [*theirs.values()])[2] < 0
    return is_clear and all(ours[one]["loss"] < theirs[another]["loss"] for one, another in seeds)


def _worst(groups: Sequence[Group], find: Callable[[Entry], Limit]) -> list[tuple[Group, Limit]]:
    return [(group, min(map(find, group.entries), key=lambda limit: limit.rank)) for group in groups]


def _reaches(limits: Sequence[tuple[Group, Limit]]) -> str:
    """The farthest first. It is empty if no model has a length."""
    alike = collections.defaultdict(list)
    for group, limit in sorted(limits, key=lambda pair: pair[1].rank, reverse=True):
        if limit.length:
            alike[limit].append(group)
    return "; ".join(f"to {limit} tokens for {_names(groups)}" for limit, groups in alike.items())


def _names(groups: Sequence[Group]) -> str:
    """In quotes where a label has a comma of its own."""
    names = [f"“{group.label}”" if "," in group.label else group.label for group in groups]
    if len(names) > MOST_NAMES:
        names[MOST_NAMES - 1 :] = [f"{len(names) - MOST_NAMES + 1} others"]
    return listed(names)
