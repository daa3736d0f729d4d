"""The text on which a saved model is evaluated."""

from collections.abc import Sequence
from dataclasses import fields, replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

from rnnlab.config.validation import ConfigSection
from rnnlab.data.codec import Codec
from rnnlab.data.corpora.base import Corpus, FileCorpus
from rnnlab.data.corpora.parallel import ParallelCorpus
from rnnlab.data.encoded import EncodedCorpus, Split
from rnnlab.data.overlap import TextHashes, hash_text
from rnnlab.data.preparation import encode_source
from rnnlab.data.sentences import TextLayout
from rnnlab.data.split_discovery import SPLITS
from rnnlab.data.table_reader import TABLE_SUFFIXES, FileFormat
from rnnlab.dynamic.stage import TuningData
from rnnlab.errors import UserError, require
from rnnlab.models import Mixture
from rnnlab.models.seq2seq.model import get_image_encoder, relocate_image_encoder
from rnnlab.runs.bleu_tokenizer import find_bleu_tokenizer
from rnnlab.runs.data_config import list_paths, make_absolute
from rnnlab.runs.provenance import (
    MAX_INHERITED_OVERLAP,
    Provenance,
    load_provenance,
    prepare_run_corpus,
)
from rnnlab.runs.run_directory import Run
from rnnlab.runs.saved_model import SavedModel
from rnnlab.system.console import log_info
from rnnlab.system.files import get_uncompressed_suffix


def _select_file_settings(
    stored: dict[str, Any], paths: list[Path], keys: set[str]
) -> dict[str, Any]:
    """Return the `stored` values of `keys`, and those of the file format that apply to `paths`."""
    files = chain.from_iterable(path.rglob("*") if path.is_dir() else [path] for path in paths)
    # A table's settings would make a table of any other file.
    has_table = any(get_uncompressed_suffix(file) in TABLE_SUFFIXES for file in files)
    keys = keys | ({field.name for field in fields(FileFormat)} if has_table else {"encoding"})
    return {key: stored[key] for key in keys & stored.keys()}


class EvaluationData:
    """The text that the user named, else the run's stored splits, else its corpus."""

    def __init__(
        self, saved: SavedModel, overrides: dict[str, Any], members: Sequence[Run] = ()
    ) -> None:
        """Apply the `data` settings in `overrides`. `members` are the runs to mix with `saved`."""
        self.run, self.members = Run.find(saved.directory), members
        self.is_mixture = bool(members) or isinstance(saved.model, Mixture)
        self.stored_data: dict[str, Any] | None = self.run.config.get("data")
        overrides = {key: value for key, value in overrides.items() if value is not None}
        if "encoder" in overrides:  # its hash shows whether it is the same
            encoder = str(overrides.pop("encoder"))
            encoder = str(make_absolute(encoder)) if list_paths(encoder)[0].is_dir() else encoder
            relocate_image_encoder(saved.model, encoder)
            self.stored_data = self.stored_data and self.stored_data | {"encoder": encoder}
        self.is_moved = bool(overrides.keys() & {"path", "train"})
        if self.is_moved:
            self._move_corpus(overrides)
        paths = {name: overrides.pop(name) for name in ("valid", "test") if name in overrides}
        if overrides and not paths:
            raise UserError(f"data.{min(overrides)} needs other text, in data.test or data.valid")
        message = "this model needs an image for each caption; for other images use caption"
        require(not (paths and get_image_encoder(saved.model)), message)
        encode = self._encode_pairs if saved.model.source_kind else self._encode_text
        self.custom_splits = {
            name: encode(name, list_paths(value), overrides, saved.codec)
            for name, value in paths.items()
        }

    def _move_corpus(self, overrides: dict[str, Any]) -> None:
        """Take new paths for the run's corpus. Its fingerprint shows whether it is the same."""
        if (
            self.stored_data is None
            or "path" not in self.stored_data
            or self.stored_data.get("name")
        ):
            hint = "name other text with data.test"
            raise UserError(f"{self.run.path} was not trained on files; {hint}")
        keys = [key for key in ("path", *SPLITS) if key in overrides and self.stored_data.get(key)]
        self.stored_data |= {key: make_absolute(overrides.pop(key)) for key in keys}
        if unused := overrides.keys() & {"path", "train"}:
            raise UserError(f"{self.run.path} was not trained with data.{min(unused)}")

    def _encode_pairs(
        self, name: str, paths: list[Path], overrides: dict[str, Any], codec: Codec
    ) -> tuple[Split, TextHashes]:
        """Read `paths` as the split `name`, in the run's languages unless they are overridden."""
        stored = self.stored_data or {}
        cls = Corpus.get_class(stored.get("corpus", "parallel"), "data.corpus")
        cls = cls if issubclass(cls, ParallelCorpus) else ParallelCorpus
        values = _select_file_settings(stored, paths, {"source", "target"})
        values["bleu_tokenizer"] = find_bleu_tokenizer(self.run.path)
        with ConfigSection("data", values | overrides) as data:
            split = data.build(cls).encode_split(list(map(str, paths)), codec, name)
        return split, hash_text(chain.from_iterable(split.references))

    def _encode_text(
        self, name: str, paths: list[Path], overrides: dict[str, Any], codec: Codec
    ) -> tuple[Split, TextHashes]:
        """Read `paths` as the run read its own files, unless its corpus was preprocessed."""
        stored = self.stored_data or {}
        stored = stored if stored.get("corpus") in ("text", "hub") else {}
        values = _select_file_settings(stored, paths, {field.name for field in fields(TextLayout)})
        with ConfigSection("data", values | overrides) as data:
            layout, reader = data.build(TextLayout), FileCorpus(**vars(data.build(FileFormat)))
        source = reader.discover_sources(None, {name: list(map(str, paths))})[name]
        # A line is a sentence, as it is for `score`, unless the run's own lines held several.
        cuts_sentences = bool(stored) and self.run.results.get("unit") != "line"
        keep_lines = "unit" not in overrides and not cuts_sentences
        split, hashes, unit = encode_source(source, layout, codec, keep_lines)
        for line in source.messages:
            log_info(line)
        if unit != "line" and layout.unit == "auto":
            log_info(f"{source.name} is cut into {unit}s; data.unit=line reads it as `score` does")
        return split, hashes

    @cached_property
    def corpus(self) -> EncodedCorpus:
        if self.stored_data is None:
            hint = "name text with data.test and data.valid"
            raise UserError(f"{self.run.path} records no corpus; {hint}")
        for key in ("path", *SPLITS) if self.stored_data["corpus"] == "text" else ():
            for path in list_paths(self.stored_data.get(key)):
                require(path.exists(), f"{path} does not exist; if it has moved, give data.{key}")
        return prepare_run_corpus(self.run, self.stored_data)

    @cached_property
    def provenance(self) -> Provenance:
        """Return the run's provenance, with the training text of the other members."""
        is_stored = self.run.provenance_file.exists()
        needs_corpus = self.is_moved or not (is_stored or self.custom_splits)
        run_provenance = load_provenance(self.run, self.corpus if needs_corpus else None)
        provenance = run_provenance.inherit(map(load_provenance, self.members))
        provenance.warn_if_incomplete()
        return provenance

    def _load_run_split(self, name: str) -> Split:
        provenance = self.provenance
        split = provenance.splits[name] if provenance.splits else getattr(self.corpus, name)
        if name not in provenance.hashes:  # only the corpus has them
            provenance = Provenance.from_corpus(self.corpus).inherit([provenance])
        leaked = provenance.get_inherited_overlap(name)
        if self.is_mixture and leaked > MAX_INHERITED_OVERLAP:
            runs = " and ".join(str(run.path) for run in (self.run, *self.members))
            raise UserError(
                f"the mixture of {runs} was trained on {leaked:.0%} of the {name} text of "
                f"{self.run.path}; mix runs that hold out the same text, or name other text with "
                "data.valid and data.test"
            )
        return provenance.update_overlap({name: split})[name]

    def load_split(self, name: str) -> Split:
        """Return the split `name`, with its overlap. It is empty if the run held nothing out."""
        if name not in self.custom_splits:
            return self._load_run_split(name)
        split, hashes = self.custom_splits[name]
        return replace(split, overlap=self.provenance.measure_overlap(hashes))

    @cached_property
    def splits(self) -> dict[str, Split]:
        splits = {name: self.load_split(name) for name in self.custom_splits or ("valid", "test")}
        require(any(splits.values()), f"{self.run.path} held nothing out; name text with data.test")
        return {name: split for name, split in splits.items() if split}

    @cached_property
    def _valid(self) -> Split:
        split = self.load_split("valid")
        require(bool(split), f"{self.run.path} has no validation text; name some with data.valid")
        return split

    @property
    def tuning(self) -> TuningData:
        is_run_corpus = "valid" not in self.custom_splits
        load_train = (lambda: self.corpus.train) if self.stored_data else None
        return TuningData(load_train, lambda: self._valid, is_run_corpus)
