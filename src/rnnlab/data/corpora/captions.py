"""The captioning corpora: a directory of images with captions, and Flickr8k."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar
from unicodedata import normalize

import numpy as np

from rnnlab.data import table_reader
from rnnlab.data.codec import Codec
from rnnlab.data.corpora.base import FileCorpus
from rnnlab.data.encoded import EncodedCorpus, PairedSplit
from rnnlab.data.images import ImageEncoder, ImageFeatures, load_cached_features
from rnnlab.data.pairs import choose_held_out, encode_lines, join_splits
from rnnlab.data.sentences import TextLayout
from rnnlab.data.sources import build_shard, list_data_files
from rnnlab.data.split_discovery import (
    SPLITS,
    Documents,
    Shard,
    Source,
    format_names,
    infer_split_name,
)
from rnnlab.data.table_reader import (
    TABLE_SUFFIXES,
    FileFormat,
    LineLocation,
    Records,
    find_column,
    select_columns,
)
from rnnlab.data.tokenization import Tokenization
from rnnlab.data.tokenizers import clean_text
from rnnlab.errors import UserError, require
from rnnlab.system.files import get_uncompressed_suffix, hash_file, list_files

_IMAGE_COLUMNS = ("image", "file_name", "filename", "file", "picture", "photo", "path")
_CAPTION_COLUMNS = ("caption", "captions", "text", "sentence", "sentences", "description")
_TEXT_FILE = re.compile(r"(?i)\.(txt|token|[ct]sv|jsonl?|ndjson|parquet)(\.(gz|bz2|xz))?$")
_OTHER_ANNOTATIONS = re.compile(r"^(instances|person_keypoints|stuff|panoptic|image_info)_|lemma")
_FLICKR_KEY = re.compile(r"([^\t]+)#\d+\t")
_MAX_CHARACTERS = 1000


@dataclass(frozen=True, kw_only=True)
class CaptionCorpus(ImageEncoder, FileCorpus, name="captions"):
    defaults: ClassVar = {"tokenizer": "bpe", "unit": "line", "context": "sentence"}
    source_kind = "pictures"

    path: str = field()  # the directory that contains the images
    picture_column: str | None = None  # the table's column of file names

    def prepare(
        self, layout: TextLayout, settings: Tokenization, codec: Codec | None
    ) -> EncodedCorpus:
        require(Path(self.path).is_dir(), f"data.path={self.path} is not a directory")
        sources = self.load_sources()
        splits, dropped_count = self._group_by_image(sources, settings.held_out)
        texts = {split: [*chain.from_iterable(splits[split].values())] for split in SPLITS}
        digest = hashlib.sha256(repr(texts).encode()).hexdigest()
        line_count = len(texts["train"])
        corpus, sentences = encode_lines(texts.__getitem__, digest, line_count, settings, codec)

        paths = [path for split in SPLITS for path in splits[split]]
        features, image_digest = load_cached_features(self, paths)
        paired: dict[str, Any] = {}
        start = 0
        for split in SPLITS:
            captions = list(splits[split].values())
            paired[split] = PairedSplit(
                ids=getattr(corpus, split).ids,
                targets=sentences[split],
                sources=ImageFeatures(features.images[start : start + len(captions)]),
                source_indices=np.repeat(np.arange(len(captions)), list(map(len, captions))),
                references=() if split == "train" else tuple(map(tuple, captions)),
            )
            start += len(captions)
        sizes = " / ".join(f"{len(splits[split]):,}" for split in SPLITS)
        message = (
            f"{sizes} images (train / valid / test); dropped {dropped_count:,} captions that are "
            f"empty, have over {_MAX_CHARACTERS:,} characters, or belong to a held-out image"
        )
        digest = hashlib.sha256(f"{corpus.fingerprint} {image_digest}".encode()).hexdigest()
        return join_splits(replace(corpus, fingerprint=digest[:20]), paired, sources, message)

    def load_sources(self) -> dict[str, Source]:
        return self.discover_sources(None if self.train else self.path, self.split_paths)

    def find_shards(self, path: str) -> tuple[list[Shard], list[str]]:
        root = Path(path).expanduser()
        files = [f for f in list_data_files(root)[0] if f == root or _TEXT_FILE.search(f.name)]
        shards = []
        for file in files:
            if read_records := self._find_reader(file, is_named=file == root):
                shards.append(
                    build_shard(root, file, self, None)._replace(read_records=read_records)
                )
        require(bool(shards), f"{path} contains no captions table; set data.train")
        used = {shard.files[0] for shard in shards}
        return shards, [file.name for file in files if file not in used]

    def _find_reader(self, file: Path, is_named: bool) -> Callable[[], Records] | None:
        """Return the reader of the captions in `file`, or None if it has other content."""
        suffix, names = get_uncompressed_suffix(file), self._caption_columns
        if _OTHER_ANNOTATIONS.search(file.name) and not is_named:
            return None
        if suffix in (".txt", ".tsv", ".token") and _FLICKR_KEY.match(
            next(self.read_lines(file), "")
        ):
            return partial(_read_flickr_records, file, self)
        if suffix in TABLE_SUFFIXES or file.name == "captions.txt" or is_named:
            return lambda: _expand_records(table_reader.read_records(file, self, names), names)
        return None

    @property
    def _caption_columns(self) -> Sequence[str]:
        return [self.column] if self.column else _CAPTION_COLUMNS

    def read_shard(self, shard: Shard) -> Documents:
        assert shard.read_records
        image_columns = [self.picture_column] if self.picture_column else _IMAGE_COLUMNS
        rows = select_columns(shard.read_records(), self, self._caption_columns, image_columns)
        for (caption, name), _ in rows:
            # Resolve a name relative to its table first, as in Hugging Face's layout.
            path = shard.files[0].parent / (name := name.strip().replace("\\", "/"))
            yield str(path.absolute()) if path.is_file() else name, caption

    def _group_by_image(
        self, sources: dict[str, Source], fraction: float
    ) -> tuple[dict[str, dict[Path, list[str]]], int]:
        """Return each split's captions by image, and the number of dropped captions."""
        find_image = _build_image_finder(Path(self.path).expanduser())
        dropped_count = 0
        splits: dict[str, dict[Path, list[str]]] = {}
        for split, source in sources.items():
            splits[split] = defaultdict(list)
            for name, caption in source.read():
                if 0 < len(caption := clean_text(caption)) <= _MAX_CHARACTERS:
                    splits[split][find_image(name)].append(caption)
                else:
                    dropped_count += 1
            require(bool(splits[split]), f"there is no {split} caption for {self.path}")
        for path in splits["train"].keys() & {*splits.get("valid", ()), *splits.get("test", ())}:
            dropped_count += len(splits["train"].pop(path))

        missing = [split for split in SPLITS if split not in splits]
        names = (path.name for path in splits["train"])
        get_split = choose_held_out(names, missing, fraction, self.path)
        for path in list(splits["train"]):
            if (split := get_split(path.name)) != "train":
                splits.setdefault(split, {})[path] = splits["train"].pop(path)
        require(bool(splits["train"]), f"every training image in {self.path} is also held out")
        return splits, dropped_count


@dataclass(frozen=True, kw_only=True)
class Flickr8k(CaptionCorpus, name="flickr8k"):
    """Hodosh et al. 2013, in its standard split. `path` contains its text files and images."""

    def load_sources(self) -> dict[str, Source]:
        require(
            not self.split_paths, "data=flickr8k has fixed splits; use data=captions for others"
        )
        sources = self.discover_sources(str(Path(self.path, "Flickr8k.token.txt")), {})
        require(len(sources) == 3, f"{self.path} lacks a list such as Flickr_8k.testImages.txt")
        return sources


def _build_image_finder(directory: Path) -> Callable[[str], Path]:
    """Return a map from an image's name in a table to the first file seen with its content.

    Names are compared in NFC, because macOS stores accents decomposed and tables composed.
    """
    by_tail = defaultdict(list)
    for file in list_files(directory):
        parts = Path(normalize("NFC", str(file.absolute()))).parts
        for length in (1, 2):  # a name with a directory must match that too
            by_tail[parts[-length:]].append(file)
    by_content: dict[bytes, Path] = {}

    @cache
    def find_image(name: str) -> Path:
        path, tail = directory / name, Path(normalize("NFC", name)).parts[-2:]
        matches = [path] if path.is_file() else by_tail[tail]
        require(bool(matches), f"there is no image {name} under {directory}")
        parents = format_names([file.parent.name for file in matches])
        require(len(matches) == 1, f"{name} is in {parents}; add its directory to the table")
        return by_content.setdefault(hash_file(matches[0]), matches[0].absolute())

    return find_image


def _expand_records(records: Records, names: Sequence[str]) -> Records:
    """Yield a record per caption, from COCO's or Karpathy's object or a list of captions."""
    for location, row in records:
        try:
            if "annotations" in row and "images" in row:
                files = {image["id"]: image["file_name"] for image in row["images"]}
                rows = [entry | {"image": files[entry["image_id"]]} for entry in row["annotations"]]
            elif isinstance(row.get("images"), list):
                rows = [i | {"caption": s["raw"]} for i in row["images"] for s in i["sentences"]]
            else:
                key = find_column(list(row), names) or ""
                rows = (
                    [row | {key: x} for x in row[key]] if isinstance(row.get(key), list) else [row]
                )
        except (KeyError, TypeError) as error:
            raise UserError(f"{location.path} is not a captions file: missing {error}") from error
        yield from ((location, expanded) for expanded in rows)


def _read_flickr_records(file: Path, file_format: FileFormat) -> Records:
    """Read lines of `image#number<tab>caption`, in the splits of any lists beside `file`."""
    by_image = defaultdict(list)
    for number, line in enumerate(file_format.read_lines(file), 1):
        location = LineLocation(file, number)
        if match := _FLICKR_KEY.match(line):
            caption = re.sub(r" (?=[.,;:!?]( |$))", "", line[match.end() :])
            by_image[match[1]].append((location, {"image": match[1], "caption": caption}))
        require(bool(match) or not line.strip(), f"{location}: expected image#number and a tab")
    lists = sorted(file.parent.glob("*.*Images.txt"))
    for list_file in lists:
        split = infer_split_name(list_file.name)
        for name in map(str.strip, file_format.read_lines(list_file)):
            yield from ((location, row | {"split": split}) for location, row in by_image[name])
    yield from () if lists else chain.from_iterable(by_image.values())
