"""The `Corpus` base class and the plain-text corpora that `data.corpus` selects."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar, TypeAlias

from rnnlab.config.registry import Component
from rnnlab.data import sources
from rnnlab.data.codec import Codec, ConventionName
from rnnlab.data.corpora import downloads
from rnnlab.data.encoded import EncodedCorpus
from rnnlab.data.preparation import prepare_corpus
from rnnlab.data.sentences import TextLayout
from rnnlab.data.split_discovery import SPLITS, Documents, Shard, Source
from rnnlab.data.table_reader import TABLE_SUFFIXES, FileFormat, split_lines
from rnnlab.data.tokenization import Tokenization
from rnnlab.errors import UserError
from rnnlab.system.files import get_uncompressed_suffix

Paths: TypeAlias = str | list[str] | None


class Corpus(Component, component_type="corpus"):
    """Base class. A subclass implements `read`; its constructor arguments are its settings."""

    defaults: ClassVar[dict[str, Any]] = {}
    """This corpus's defaults for the `data` settings that are common to all corpora."""

    convention: ClassVar[ConventionName | None] = None

    has_paths: ClassVar[bool] = False
    """Whether its settings `path`, `train`, `valid` and `test` name files."""

    source_kind: ClassVar[str | None] = None
    """The modality that each sentence is conditioned on; matches a model's `source_kind`."""

    def prepare(
        self, layout: TextLayout, settings: Tokenization, codec: Codec | None
    ) -> EncodedCorpus:
        """Encode the corpus with `layout` and `settings`. If `codec` is None, learn one."""
        return prepare_corpus(self.load_sources(), layout, settings, self.convention, codec)

    def read(self) -> Mapping[str, Iterable[str]]:
        """Return the documents of `train`, and optionally of `valid` and `test`.

        Called several times. Missing splits are taken from the end of `train`.
        """
        raise UserError(f"{type(self).__name__} must define read")

    def load_sources(self) -> dict[str, Source]:
        """Return a `Source` for each split."""
        names = list(self.read())
        if "train" not in names or not set(names) <= set(SPLITS):
            expected = "must return train and may add valid and test"
            raise UserError(f"{type(self).__name__}.read {expected}, got {names}")
        return {split: self._build_source(split) for split in names}

    def _build_source(self, split: str) -> Source:
        def read_split() -> Documents:
            texts = self.read()[split]
            return map(split_lines, [texts] if isinstance(texts, str) else texts)

        digest = hashlib.sha256()
        for lines in read_split():
            digest.update("\n".join([*lines, "\0"]).encode())
        return Source(f"the {split} text of {self.registered_name}", digest.hexdigest(), read_split)


class PtbCorpus(Corpus, name="ptb"):
    """Penn Treebank with Mikolov's preprocessing."""

    defaults: ClassVar = {"unit": "line", "tokenizer": "whitespace", "min_count": 1}
    convention = "ptb"

    def load_sources(self) -> dict[str, Source]:
        return downloads.load_ptb_sources()


@dataclass(frozen=True)
class BrownCorpus(Corpus, name="brown"):
    """Split after 800,000 and 1,000,000 words, as in Bengio et al. 2003."""

    defaults: ClassVar = {"unit": "line", "tokenizer": "whitespace", "min_count": 4}
    convention = "brown"
    has_paths = True

    path: str | None = None  # brown.zip or an NLTK data directory; None: find or download it
    url: str = downloads.BROWN_URL  # the download URL

    def load_sources(self) -> dict[str, Source]:
        return downloads.load_brown_sources(Path(self.path) if self.path else None, self.url)


@dataclass(frozen=True)
class ShardedCorpus(Corpus):
    """A corpus whose splits are found by `discover_splits`."""

    train: Paths = None  # the training data: one path or hub split, or a list of them
    valid: Paths = None  # the validation data; None: found by name, or split from `train`
    test: Paths = None  # the test data; None: found by name, or split from `train`
    split_column: str | None = "split"  # the column, if a table has it, that names each row's split

    @property
    def split_paths(self) -> dict[str, list[str]]:
        values = {split: value for split in SPLITS if (value := getattr(self, split))}
        return {split: [x] if isinstance(x, str) else list(x) for split, x in values.items()}

    def find_shards(self, path: str) -> tuple[list[Shard], list[str]]:
        """Return the shards at `path`, and the names of its other content."""
        raise NotImplementedError

    def read_shard(self, shard: Shard) -> Documents:
        """Yield the documents or the pairs of `shard`."""
        raise NotImplementedError

    def discover_sources(self, path: str | None, paths: dict[str, list[str]]) -> dict[str, Source]:
        """Return a source for each split in `paths`, and for any other that `path` has."""
        if path and "train" in paths:
            held_out = {split: paths[split] for split in SPLITS[1:] if split in paths}
            return self.discover_sources(path, held_out) | self.discover_sources(None, paths)
        return sources.load_sources(self.find_shards, self.read_shard, path, paths, self)


@dataclass(frozen=True)
class FileCorpus(FileFormat, ShardedCorpus, name="text"):
    """User-provided text files. A subclass finds and reads other kinds of file."""

    has_paths = True

    path: str | None = None  # a file or a directory, instead of `train`

    def load_sources(self) -> dict[str, Source]:
        if (self.path is None) == (not self.train):
            got = "neither" if self.path is None else "both"
            raise UserError(f"data={self.registered_name} needs data.path or data.train, got {got}")
        return self.discover_sources(self.path, self.split_paths)

    def find_shards(self, path: str) -> tuple[list[Shard], list[str]]:
        paths = map(Path, chain([self.path or ""], *self.split_paths.values()))
        has_tables = any(get_uncompressed_suffix(other) in TABLE_SUFFIXES for other in paths)
        return sources.find_text_shards(Path(path).expanduser(), self, has_tables)

    def read_shard(self, shard: Shard) -> Documents:
        return sources.read_documents(shard, self)


@dataclass(frozen=True, kw_only=True)
class HubCorpus(ShardedCorpus, name="hub"):
    """A Hugging Face data set."""

    name: str  # the data set's name on the hub
    subset: str | None = None  # the data set's configuration
    column: str | None = None  # the text column; None: `text`, `sentence` or the only column

    def load_sources(self) -> dict[str, Source]:
        return self.discover_sources(self.name, self.split_paths)

    def find_shards(self, path: str) -> tuple[list[Shard], list[str]]:
        return sources.find_hub_shards(self.name, self.subset, path, self.split_paths)

    def read_shard(self, shard: Shard) -> Documents:
        return sources.read_documents(shard, FileFormat(column=self.column))
