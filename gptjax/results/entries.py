"""What a result says of each model, and models grouped into named curves."""

import collections
import itertools
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

Row = dict[str, Any]
IDENTITY = ("model", "step", "scheme", "extension", "train_length")
SAME_LOSS = 1e-3  # nats; one model on two machines differs by less


@dataclass(frozen=True)
class Entry:
    """One model, at one step, under one extension."""

    facts: Row
    rows: dict[int, Row]  # by length
    bins: list[Row]  # the loss by position
    probes: list[Row]
    label: str | None = None  # given by a sweep, and shared by its seeds
    place: Mapping[str, str] | None = None  # in a sweep's grid

    def probe(self, name: str) -> list[Row]:
        return [row for row in self.probes if row["probe"] == name]

    @property
    def probe_names(self) -> list[str]:
        """RULER's tasks count as the one probe `ruler`."""
        return list(dict.fromkeys(row["probe"] for row in self.probes if "ruler_task" not in row))

    def is_of_same_model(self, other: Self) -> bool:
        """By content. A result that has no `id` can only show that it differs, by other losses on the same targets."""
        if "id" in self.facts and "id" in other.facts:
            return self.facts["id"] == other.facts["id"]
        pairs = ((row["loss"], other.rows[length]["loss"]) for length, row in self.rows.items() if length in other.rows)
        return all(abs(ours - theirs) < SAME_LOSS for ours, theirs in pairs if None not in (ours, theirs))

    def joined(self, other: Self) -> Self:
        """With what another evaluation of the same model adds."""
        probes = {(row["probe"], row["length"], row["depth"]): row for row in other.probes + self.probes}
        pair_up = Group("", [self]).pairs_with(Group("", [other]))
        rows = dict(sorted(((other.rows if pair_up or not self.rows else {}) | self.rows).items()))
        return replace(self, rows=rows, bins=max(self.bins, other.bins, key=len), probes=list(probes.values()))


def entries_of(results: Mapping[str, Any]) -> list[Entry]:
    def entry(facts: Row) -> Entry:
        rows, positions, probes = (
            [row for row in results[part] if all(row.get(key) == facts.get(key) for key in (*IDENTITY, "id"))]
            for part in ("rows", "positions", "probes")
        )
        return Entry(facts, {row["length"]: row for row in rows}, positions[0]["bins"] if positions else [], probes)

    return [entry(facts) for facts in results["models"]]


@dataclass(frozen=True)
class Group:
    """Entries that differ in the seed alone: one curve, or one line of a table."""

    label: str
    entries: Sequence[Entry]
    number: int = 0  # its style in figures

    @property
    def facts(self) -> Row:
        return self.entries[0].facts

    def rows_at(self, length: int) -> list[Row]:
        return [entry.rows[length] for entry in self.entries if length in entry.rows]

    def scored_at(self, length: int) -> list[Row]:
        return [row for row in self.rows_at(length) if row["status"] == "ok"]

    def pairs_with(self, other: Self) -> bool:
        """Whether their losses are of the same tokens, in the same blocks."""
        rows = (row for entry in (*self.entries, *other.entries) for row in entry.rows.values())
        blocks = {tuple(row["block_tokens"]) for row in rows if row["status"] == "ok"}
        return self.facts["tokenizer"] == other.facts["tokenizer"] and len(blocks) <= 1

    def probe(self, name: str) -> list[Row]:
        return [row for entry in self.entries for row in entry.probe(name)]


def apart(entries: Iterable[Entry]) -> list[Group]:
    return _labelled([[entry] for entry in entries])


def over_seeds(entries: Iterable[Entry]) -> list[Group]:
    """A model that was evaluated twice counts once."""
    groups: dict[tuple, dict[int | None, Entry]] = collections.defaultdict(dict)
    for entry in entries:
        facts = entry.facts
        # A sweep's fine-tunes start from a run of their own seed, so only the label shows that they are alike.
        kind = entry.label or facts["recipe"], *(facts[key] for key in ("corpus", *IDENTITY[1:]))
        for number in itertools.count():  # another model of the same recipe and seed starts another group
            known = groups[kind, number].setdefault(facts["seed"], entry)
            if known.is_of_same_model(entry):
                groups[kind, number][facts["seed"]] = known.joined(entry)
                break
    return _labelled([list(seeds.values()) for seeds in groups.values()])


def _labelled(groups: Sequence[Sequence[Entry]]) -> list[Group]:
    """Each gets the shortest of its names that no other has."""

    def names(number: int, entries: Sequence[Entry]) -> list[str]:
        facts = entries[0].facts
        folder = os.path.basename(os.path.abspath(facts["model"]))  # noqa: PTH100, PTH119
        short = entries[0].label or (facts["scheme"] if len(entries) > 1 else folder)
        choices = [short, facts["model"], f"{short} @{facts['step']}", f"{facts['model']} #{number + 1}"]
        return [name + (f" + {facts['extension']}" if facts["extension"] else "") for name in choices]

    choices = [names(number, entries) for number, entries in enumerate(groups)]
    uses = [collections.Counter(column) for column in zip(*choices, strict=True)]
    return [
        Group(next(name for name, used in zip(own, uses, strict=True) if used[name] == 1), entries, number)
        for number, (own, entries) in enumerate(zip(choices, groups, strict=True))
    ]


def lengths_of(groups: Sequence[Group]) -> list[int]:
    return sorted({length for group in groups for entry in group.entries for length in entry.rows})


def probes_of(groups: Sequence[Group]) -> list[str]:
    return list(dict.fromkeys(name for group in groups for entry in group.entries for name in entry.probe_names))


def loss_measure(groups: Sequence[Group]) -> tuple[str, str]:
    """The field of a row that compares these models, and its unit."""
    same_tokens = len({group.facts["tokenizer"] for group in groups}) == 1
    return ("loss", "nats per token") if same_tokens else ("bits_per_byte", "bits per byte")
