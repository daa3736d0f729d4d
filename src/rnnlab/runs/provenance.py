"""`provenance.npz`: a run's held-out splits, and hashes of all text that its model learned from."""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any
from zipfile import BadZipFile

import numpy as np

from rnnlab.data.encoded import EncodedCorpus, PairedSplit, Sentences, Split
from rnnlab.data.overlap import HashIndex, TextHashes, build_index, compute_overlap
from rnnlab.errors import UserError
from rnnlab.runs.data_config import DataConfig
from rnnlab.runs.run_directory import Run
from rnnlab.system.console import log_info
from rnnlab.system.files import write_atomically

# Of a split, beyond what its own corpus repeats. Related corpora share a few percent by chance.
MAX_INHERITED_OVERLAP = 0.05

_HELD_OUT = ("valid", "test")


@dataclass(frozen=True)
class Provenance:
    # The training text of the run, of its `init_from` ancestors and of a mixture's members.
    training: HashIndex = field(default_factory=build_index)
    unrecorded: tuple[str, ...] = ()  # those among these runs whose training text is unknown
    fingerprint: str | None = None  # of the run's corpus
    # By split name. Splits of images are not stored, since their features are large.
    splits: dict[str, Split] = field(default_factory=dict)
    hashes: dict[str, TextHashes] = field(default_factory=dict)
    corpus_overlap: dict[str, float] = field(default_factory=dict)  # with that corpus alone

    @classmethod
    def from_corpus(cls, corpus: EncodedCorpus) -> "Provenance":
        """Describe a model that is trained on `corpus` alone."""
        splits = {name: getattr(corpus, name) for name in _HELD_OUT}
        if any(
            isinstance(s, PairedSplit) and s.sources.modality != "text" for s in splits.values()
        ):
            splits = {}
        index, hashes = corpus.training_hashes, corpus.held_out_hashes
        overlap = {name: compute_overlap(hashes[name], index) for name in hashes}
        return cls(index, (), corpus.fingerprint, splits, hashes, overlap)

    def inherit(self, parents: Iterable["Provenance"]) -> "Provenance":
        """Return a copy that also has the training text of `parents`."""
        result = self
        for parent in parents:
            training = build_index(result.training, parent.training)
            unrecorded = tuple(dict.fromkeys(result.unrecorded + parent.unrecorded))
            result = replace(result, training=training, unrecorded=unrecorded)
        return result

    def measure_overlap(self, text: TextHashes) -> float | None:
        """Return the fraction of `text` that was trained on, or None if nothing is recorded."""
        is_unknown = self.unrecorded and not len(self.training)
        return None if is_unknown else compute_overlap(text, self.training)

    def update_overlap(self, splits: Mapping[str, Split]) -> dict[str, Split]:
        """Return the run's own `splits`, with an `overlap` that counts inherited training text."""
        return {
            name: replace(split, overlap=self.measure_overlap(self.hashes[name]))
            for name, split in splits.items()
        }

    def get_inherited_overlap(self, name: str) -> float:
        """Return the overlap of the split `name`, less that with its own corpus's training text."""
        return compute_overlap(self.hashes[name], self.training) - self.corpus_overlap[name]

    def warn_if_incomplete(self) -> None:
        """Log a warning if `overlap` counts the training text of only some of the runs."""
        if self.unrecorded and len(self.training):
            names = ", ".join(self.unrecorded)
            log_info(f"warning: overlap does not count the unknown training text of {names}")

    def write(self, run: Run) -> None:
        """Store this in `run`, atomically."""
        arrays: dict[str, Any] = {f"{name}.hashes": self.hashes[name] for name in self.hashes}
        splits = {name: _pack_split(name, split, arrays) for name, split in self.splits.items()}
        metadata = {"unrecorded": self.unrecorded, "fingerprint": self.fingerprint}
        content = json.dumps(metadata | {"splits": splits, "overlap": self.corpus_overlap})
        with write_atomically(run.provenance_file) as path:
            np.savez(path, training=self.training, metadata=content.encode(), **arrays)

    @classmethod
    def read(cls, run: Run) -> "Provenance":
        """Return what `write` stored in `run`."""
        try:
            with np.load(run.provenance_file) as arrays:
                stored = json.loads(arrays["metadata"].item())
                return cls(
                    arrays["training"],
                    tuple(stored["unrecorded"]),
                    stored["fingerprint"],
                    {name: _unpack_split(name, s, arrays) for name, s in stored["splits"].items()},
                    {name: arrays[f"{name}.hashes"] for name in stored["overlap"]},
                    stored["overlap"],
                )
        except (BadZipFile, EOFError, KeyError, ValueError) as error:
            hint = "delete it to read the run's corpus again"
            raise UserError(f"{run.provenance_file} is damaged; {hint}") from error


def _pack_split(name: str, split: Split, arrays: dict[str, Any]) -> dict[str, Any]:
    """Add the arrays of `split` to `arrays` under `name`, and return its other fields."""
    if not (isinstance(split, PairedSplit) and isinstance(split.sources, Sentences)):
        arrays[f"{name}.ids"] = split.ids
        return {"documents": split.documents, "characters": split.characters}
    arrays[f"{name}.ids"], arrays[f"{name}.indices"] = split.ids, split.source_indices
    arrays[f"{name}.sources"] = split.sources.flatten()
    arrays[f"{name}.targets"] = split.targets.flatten()
    return {"references": split.references, "bleu_tokenizer": split.bleu_tokenizer}


def _unpack_split(name: str, stored: dict[str, Any], arrays: Mapping[str, Any]) -> Split:
    if "references" not in stored:
        return Split(arrays[f"{name}.ids"], tuple(stored["documents"]), stored["characters"])
    return PairedSplit(
        ids=arrays[f"{name}.ids"],
        sources=Sentences.from_ids(arrays[f"{name}.sources"]),
        targets=Sentences.from_ids(arrays[f"{name}.targets"]),
        source_indices=arrays[f"{name}.indices"],
        references=tuple(map(tuple, stored["references"])),
        bleu_tokenizer=stored["bleu_tokenizer"],
    )


def load_provenance(
    run: Run, corpus: EncodedCorpus | None = None, descendants: tuple[Run, ...] = ()
) -> Provenance:
    """Return the provenance of `run`, which was trained on `corpus` if that is given.

    Older releases stored none. It is then rebuilt from the corpora and runs that still exist.
    """
    if run.provenance_file.exists():
        return Provenance.read(run)
    config = {} if run in descendants else run.config  # renaming runs can make a cycle
    data = config.get("data") or {}
    # Counting overlap is not worth a download, nor encoding images.
    is_local = data.get("path") or data.get("train") or data.get("corpus") == "ptb"
    if corpus is None and is_local and not data.get("name") and "encoder" not in data:
        with suppress(UserError):
            corpus = prepare_run_corpus(run, data)
    run_provenance = (
        Provenance.from_corpus(corpus) if corpus else Provenance(unrecorded=(str(run.path),))
    )
    paths = filter(None, config.get("mixture") or [config.get("init_from")])
    return run_provenance.inherit(
        load_provenance(Run.find(path), None, (*descendants, run)) for path in paths
    )


def prepare_run_corpus(run: Run, data: dict[str, Any]) -> EncodedCorpus:
    """Prepare the corpus of `run` from the `data` settings, and check that it is unchanged."""
    corpus = DataConfig(data, run.path).corpus
    require_same_corpus(run, corpus)
    return corpus


def require_same_corpus(run: Run, corpus: EncodedCorpus) -> None:
    """Raise UserError unless `corpus` has the fingerprint that `run` stored."""
    expected = run.results.get("data_fingerprint")
    if expected is None and run.provenance_file.exists():  # its results are of other text
        expected = Provenance.read(run).fingerprint
    if expected not in (None, corpus.fingerprint):
        raise UserError(
            f"the text has changed since {run.path} was trained on it, or this release splits it "
            f"differently; train on with {run.format_override('init_from')}, or evaluate with "
            "data.test=FILE"
        )
