"""The translation corpora: user-provided sentence pairs, and Multi30k."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar, Literal

from rnnlab.config.validation import Count
from rnnlab.data import pairs
from rnnlab.data.cache import get_cache_directory
from rnnlab.data.codec import Codec
from rnnlab.data.corpora.base import FileCorpus
from rnnlab.data.corpora.downloads import download_file
from rnnlab.data.encoded import MAX_SOURCE_TOKENS, EncodedCorpus, PairedSplit
from rnnlab.data.sentences import TextLayout
from rnnlab.data.sources import find_hub_shards
from rnnlab.data.split_discovery import Documents, Shard, Source
from rnnlab.data.table_reader import select_columns
from rnnlab.data.tokenization import Tokenization
from rnnlab.errors import UserError, require

BleuTokenizer = Literal["13a", "intl", "zh", "char", "none"]

MULTI30K_URL = (
    "https://raw.githubusercontent.com/multi30k/dataset/"
    "a3d2e0d26b56f3846f66a952536ffed4e401d05a/data/task1/tok"
)
_MULTI30K_SETS = {"train": "train", "valid": "val", "test": "test_2016_flickr"}
_MULTI30K_SHA256 = {
    ("train", "en"): "08925f8e0572bcd5a006702fc5fe20e2d77c6917d4eebd576fc20de6693c2119",
    ("train", "de"): "cb5a23529b65ec2061f1dc446192a9c37382b63cc75f81a0be59d34894b3a505",
    ("valid", "en"): "46573ce391ae227f1c72f873392436a20ef18e0a6d518098cfbd70b77c8572ec",
    ("valid", "de"): "97232bd273eceb7207f689527386a97e4be2616b18ada47576bdaf96c8ae1f00",
    ("test", "en"): "5b7f32627cf99eced828311b955dae9800bb52bc8b91cf8b6526829e605b29d2",
    ("test", "de"): "c6a33d39d48f9f510de147651316cd9d918e09ad0219df734a2f16b6baccacc4",
}


@dataclass(frozen=True, kw_only=True)
class ParallelCorpus(FileCorpus, name="parallel"):
    defaults: ClassVar = {"tokenizer": "bpe", "unit": "line", "context": "sentence"}
    source_kind = "text"

    source: str  # the source files' suffix, as in train.en, or a table's column
    target: str  # the target files' suffix, or a table's column
    name: str | None = None  # a Hugging Face data set, instead of `path`
    subset: str | None = None  # the data set's configuration
    weights: list[Count] | None = None  # how often an epoch repeats each corpus in `train`
    max_length: Count = 200  # training skips pairs with more tokens than this
    bleu_tokenizer: BleuTokenizer | None = None  # sacrebleu's; None: by the references

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.source != self.target, f"data.source and data.target are both {self.source!r}")
        require(
            self.column is None, "data.source and data.target name the columns, not data.column"
        )
        require(bool(self.name) or not self.subset, f"data.subset={self.subset} needs data.name")
        require(not (self.name and self.path), "set only one of data.name and data.path")
        require(
            not self.name or self.encoding == "utf-8", "data.encoding is for files, not data.name"
        )
        if self.max_length > MAX_SOURCE_TOKENS:
            raise UserError(f"data.max_length={self.max_length} exceeds {MAX_SOURCE_TOKENS:,}")
        if self.weights and len(self.weights) != len(self.split_paths.get("train", ())):
            raise UserError(f"data.weights={self.weights} needs as many paths in data.train")

    def prepare(
        self, layout: TextLayout, settings: Tokenization, codec: Codec | None
    ) -> EncodedCorpus:
        sources = self.load_sources()
        tokenizer = self.select_bleu_tokenizer(sources.get("test") or sources["train"])
        weights = self._iter_weights() if self.weights else None
        return pairs.prepare_pairs(sources, settings, codec, self.max_length, tokenizer, weights)

    def encode_split(self, paths: list[str], codec: Codec, split: str = "test") -> PairedSplit:
        """Encode the files at `paths`, in this corpus's languages, as the held-out `split`."""
        source = replace(self, name=None, subset=None).discover_sources(None, {split: paths})[split]
        return pairs.encode_pairs(source, codec, self.select_bleu_tokenizer(source))

    def select_bleu_tokenizer(self, source: Source) -> str | None:
        """Return sacrebleu's tokenizer for `source`, or None to choose it by script."""
        return self.bleu_tokenizer

    def load_sources(self) -> dict[str, Source]:
        if self.name:
            return self.discover_sources(self.name, self.split_paths)
        return super().load_sources()

    def find_shards(self, path: str) -> tuple[list[Shard], list[str]]:
        if self.name:
            return find_hub_shards(self.name, self.subset, path, self.split_paths)
        return pairs.find_pair_shards(Path(path).expanduser(), (self.source, self.target), self)

    def read_shard(self, shard: Shard) -> Documents:
        if shard.read_records is None:
            return pairs.read_aligned_lines(shard.files[0], shard.files[1], self)
        rows = select_columns(shard.read_records(), self, [self.source], [self.target])
        return (pair for pair, _ in rows)

    def _iter_weights(self) -> Iterator[int]:
        """Yield the weight of each training pair."""
        for path, weight in zip(self.split_paths["train"], self.weights or (), strict=True):
            source = self.discover_sources(None, self.split_paths | {"train": [path]})["train"]
            yield from (weight for _ in source.read())


@dataclass(frozen=True, kw_only=True)
class Multi30k(ParallelCorpus, name="multi30k"):
    """Elliott et al. 2016, lower-cased and tokenised. Without `path` it is downloaded once."""

    source: str = "en"
    target: str = "de"
    url: str = MULTI30K_URL

    def load_sources(self) -> dict[str, Source]:
        require(not self.name, f"data.name={self.name} requires data=parallel")
        return self.discover_sources(self.path or str(self._download_files()), self.split_paths)

    def find_shards(self, path: str) -> tuple[list[Shard], list[str]]:
        shards, skipped = super().find_shards(path)
        later = [shard for shard in shards if re.search(r"test_20(?!16)", shard.name)]
        return [shard for shard in shards if shard not in later], [*skipped, *map(str, later)]

    def select_bleu_tokenizer(self, source: Source) -> str | None:
        # The published `tok` files are tokenized and in lower case. The `raw` ones are neither.
        is_tokenized = all(target == target.lower() for _, target in source.read())
        return self.bleu_tokenizer or ("none" if is_tokenized else None)

    def _download_files(self) -> Path:
        if {self.source, self.target} != {"en", "de"}:
            raise UserError(f"Multi30k {self.source}-{self.target} requires data.path")
        directory = get_cache_directory() / "multi30k"
        for (split, language), sha256 in _MULTI30K_SHA256.items():
            name = f"{_MULTI30K_SETS[split]}.lc.norm.tok.{language}"
            download_file(f"{self.url}/{name}", sha256, directory / name)
        return directory
