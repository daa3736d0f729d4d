"""`--where`, for the command line and the dashboard.

`FilterIndex` holds its meaning: which names stand for which setting, and which runs have which
value. The dashboard gets that index as JSON, and only looks a condition up in it.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property

from rnnlab.config.validation import format_unknown_setting
from rnnlab.errors import UserError, require
from rnnlab.reporting.records import RunRecord

# The keys that hold the choice of each config group, as in `model=lstm`.
_GROUP_KEYS = {
    "model": ("model.family", "model.cell"),
    "data": ("data.corpus",),
    **{group: (f"{group}.name",) for group in ("optimizer", "adapt", "logger")},
}


class FilterIndex:
    def __init__(self, records: Sequence[RunRecord], keys: set[str] | None = None) -> None:
        """Index the status of `records` and their fields, or only those in `keys`."""
        self.records = records
        # For each key and each normalized value, the indices of the records that have it.
        self.indices: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
        for index, record in enumerate(records):
            fields = {k: v for k, v in record.fields.items() if keys is None or k in keys}
            fields["status"] = record.results["status"]
            for key, value in [*fields.items(), *_iter_group_choices(fields)]:
                self.indices[key][_normalize_value(value)].append(index)

    @cached_property
    def keys_by_name(self) -> dict[str, list[str]]:
        """The keys that each name can stand for: itself, or else those that end with it."""
        by_suffix = defaultdict(list)
        for key in self.indices:
            parts = key.split(".")
            for start in range(1, len(parts)):
                by_suffix[".".join(parts[start:])].append(key)
        for suffix, keys in by_suffix.items():  # `lr` is the one that differs between the runs
            by_suffix[suffix] = [key for key in keys if len(self.indices[key]) > 1] or keys
        return by_suffix | {key: [key] for key in self.indices}

    def select_indices(self, condition: str, flag: str) -> set[int]:
        """Return the indices of the records that meet `condition`, which was given with `flag`."""
        name, equals, text = condition.partition("=")
        name, is_negated = name.removesuffix("!").strip(), name.endswith("!")
        require(bool(equals), f"{flag} must be KEY=VALUE or KEY!=VALUE, got {condition}")
        if name not in self.keys_by_name:
            raise UserError(format_unknown_setting(name, list(self.keys_by_name)))
        key, *others = self.keys_by_name[name]
        require(not others, f"{name} is ambiguous; use {' or '.join([key, *others])}")
        values = map(_normalize_value, [text, *text.split(",")])
        matches = {index for value in values for index in self.indices[key].get(value, ())}
        return set(range(len(self.records))) - matches if is_negated else matches


def filter_records(
    records: list[RunRecord], conditions: Iterable[str], flag: str = "--where"
) -> list[RunRecord]:
    """Return the `records` that meet all `conditions`: KEY=VALUE, KEY!=VALUE or KEY=A,B."""
    index, selected = FilterIndex(records), set(range(len(records)))
    for condition in conditions:
        selected &= index.select_indices(condition, flag)
        require(bool(selected), f"no run is left with {condition}")
    return [records[position] for position in sorted(selected)]


def _iter_group_choices(fields: dict[str, object]) -> Iterable[tuple[str, object]]:
    for group, keys in _GROUP_KEYS.items():
        choices = {fields[key] for key in keys if key in fields}
        if group == "model" and "seq2seq" in choices:  # its cell does not make it `model=lstm`
            choices = {"seq2seq"}
        elif group == "model" and choices & {"tanh", "sigmoid"}:
            choices.add("rnn")
        yield from ((group, choice) for choice in choices)


def _normalize_value(value: object) -> str:
    """Normalize `value` so that 1e-3 equals 0.001, null equals None, and [0, 1] equals [0,1]."""
    text = "null" if value is None else str(value).strip().lower().replace(", ", ",")
    try:
        return repr(float(text)) if math.isfinite(float(text)) else text
    except ValueError:
        return text
