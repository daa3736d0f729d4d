"""Find, read and encode sentence pairs. Both sides share one vocabulary."""

import hashlib
import math
import re
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from rnnlab.data.codec import Codec
from rnnlab.data.encoded import (
    MAX_SOURCE_TOKENS,
    EncodedCorpus,
    IndexArray,
    PairedSplit,
    Sentences,
    Split,
)
from rnnlab.data.preparation import encode_source, prepare_corpus
from rnnlab.data.sentences import MAX_SENTENCE_CHARACTERS, TextLayout
from rnnlab.data.sources import build_shard, list_data_files
from rnnlab.data.split_discovery import SPLITS, Shard, Source, infer_split_name
from rnnlab.data.table_reader import TABLE_SUFFIXES, FileFormat, is_table
from rnnlab.data.tokenization import Tokenization
from rnnlab.data.tokenizers import clean_text
from rnnlab.errors import UserError, require
from rnnlab.system.files import get_uncompressed_suffix

Pair = tuple[str, str]

MAX_HELD_OUT = 2000  # sources in a generated held-out split, as in standard test sets

_LAYOUT = TextLayout("line", keep_blank_lines=True)


def read_aligned_lines(first: Path, second: Path, file_format: FileFormat) -> Iterator[Pair]:
    """Zip the lines of `first` and `second`. Only trailing blank lines may be unmatched."""
    pair_count, surplus = 0, []
    for left, right in zip_longest(file_format.read_lines(first), file_format.read_lines(second)):
        if left is None or right is None:
            surplus.append(bool((left or right or "").strip()))
        else:
            pair_count += 1
            yield left, right
    if any(surplus):
        counts = [pair_count + len(surplus) * (line is not None) for line in (left, right)]
        mismatch = f"{first} has {counts[0]:,} lines and {second} has {counts[1]:,}"
        raise UserError(f"{mismatch}; they must match line by line")


def _parse_file_name(file: Path, languages: Pair) -> tuple[Path, str] | None:
    """Return the stem and the language of `train.en`, `train_en.txt.gz` or `en-train.txt`."""
    name = re.sub(r"(?i)(\.txt)?(\.(gz|bz2|xz))?$", "", file.name, count=1)
    is_text = get_uncompressed_suffix(file) not in TABLE_SUFFIXES
    for template in (r"(?:(.*)[._-])?{}", r"{}[._-]([^.]*)") if is_text else ():
        for language in languages:
            if match := re.fullmatch(template.format(re.escape(language)), name, re.IGNORECASE):
                return file.with_name(match[1] or "_"), language
    return None


def find_pair_shards(
    path: Path, languages: Pair, file_format: FileFormat
) -> tuple[list[Shard], list[str]]:
    """Resolve `path`: a directory, a table, one file of a pair, or a pair's common prefix."""
    is_numbered, names = languages[0].isdigit(), [languages[0]]
    files, all_files = (
        list_data_files(path) if path.is_dir() else (sorted(path.parent.glob("*")), [])
    )
    stems: dict[Path, dict[str, Path]] = defaultdict(dict)
    for file in () if is_numbered else files:
        if parsed := _parse_file_name(file, languages):
            stems[parsed[0]][parsed[1]] = file
    if not path.is_dir():
        sides = stems.get((_parse_file_name(path, languages) or [path])[0], {})
        if len(sides) < 2 and (not sides or get_uncompressed_suffix(path) == ".txt"):
            (file,), _ = list_data_files(path)
            return [build_shard(path, file, file_format, names)], []
        stems = {path: sides}

    shards = []
    for stem, sides in stems.items():
        name = "" if stem == path else str(stem.relative_to(path))
        if len(sides) == 2:
            shards.append(Shard(name, (sides[languages[0]], sides[languages[1]])))
        elif infer_split_name(name) in (None, "train"):  # a test set may lack references
            (language,), (file,) = set(languages) - sides.keys(), sides.values()
            raise UserError(f"{file} has no {language} file in its directory")
    for file in () if shards else files:
        is_text = get_uncompressed_suffix(file) == ".txt"
        has_header = is_text and (is_numbered or is_table(file, file_format, names))
        if has_header or get_uncompressed_suffix(file) in TABLE_SUFFIXES:
            shards.append(build_shard(path, file, file_format, names))
    example = "train.{} and train.{}".format(*languages)
    require(bool(shards), f"{path} contains neither a table nor files like {example}")
    used = {file for shard in shards for file in shard.files}
    return shards, [file.name for file in all_files if file not in used]


def choose_held_out(
    keys: Iterable[str], missing: list[str], fraction: float, origin: str
) -> Callable[[str], str]:
    """Return a map from key to split that puts `fraction` of `keys` in each `missing` split.

    Equal keys are in the same split, and their order has no effect.
    """

    def hash_key(key: str) -> int:
        return int.from_bytes(hashlib.blake2b(key.lower().encode(), digest_size=7).digest())

    if not missing:
        return lambda key: "train"
    require(fraction > 0, "data.held_out=0 is for n-grams; a neural model needs validation data")
    hashes = np.unique(np.fromiter(map(hash_key, keys), np.int64))
    split_size = min(MAX_HELD_OUT, math.ceil(fraction * len(hashes)))
    held_out_count = split_size * len(missing)
    if len(hashes) <= held_out_count:
        raise UserError(f"{origin} is too small to split into training, validation and test data")
    split_by_hash = {int(hashes[i]): missing[i // split_size] for i in range(held_out_count)}
    return lambda key: split_by_hash.get(hash_key(key), "train")


def encode_lines(
    get_lines: Callable[[str], Iterable[str]],
    fingerprint: str,
    train_line_count: int,
    settings: Tokenization,
    codec: Codec | None,
) -> tuple[EncodedCorpus, dict[str, Sentences]]:
    """Encode `get_lines(split)` for each split, with exactly one sentence per line."""
    if settings.tokenizer == "bpe" and settings.max_vocab is None:
        # More text supports a larger subword vocabulary: from 1,000 to 16,000 tokens.
        vocab_size = int(np.clip(round(37 * math.sqrt(train_line_count), -3), 1000, 16_000))
        settings = replace(settings, max_vocab=vocab_size)

    def build_source(split: str) -> Source:
        return Source(f"the {split} text", fingerprint, lambda: [get_lines(split)], is_prose=False)

    sources = {split: build_source(split) for split in SPLITS}
    corpus = prepare_corpus(sources, _LAYOUT, settings, codec=codec)
    corpus = replace(corpus, codec=replace(corpus.codec, keeps_blank_lines=False))
    return corpus, {split: Sentences.from_ids(getattr(corpus, split).ids[1:]) for split in SPLITS}


def prepare_pairs(
    sources: dict[str, Source],
    settings: Tokenization,
    codec: Codec | None,
    max_length: int,
    bleu_tokenizer: str | None,
    weights: Iterable[int] | None = None,
) -> EncodedCorpus:
    """Encode `sources`, dropping empty or overlong pairs except from provided held-out splits.

    `weights` has the number of times that an epoch repeats each pair of `sources["train"]`.
    """
    origin, counts = sources["train"].name, Counter[str]()

    def read_usable_pairs() -> Iterator[tuple[int, Pair]]:
        counts.clear()
        for index, (source, target) in enumerate(sources["train"].read()):
            pair = clean_text(source), clean_text(target)
            is_long = max(map(len, pair)) > MAX_SENTENCE_CHARACTERS
            counts[status := "empty" if not all(pair) else "long" if is_long else "usable"] += 1
            if status == "usable":
                yield index, pair

    held_out = {split: read_all_pairs(sources[split]) for split in SPLITS[1:] if split in sources}
    missing = [split for split in SPLITS[1:] if split not in held_out]
    keys = (source for _, (source, _) in read_usable_pairs())
    get_split = choose_held_out(keys, missing, settings.held_out, origin)
    train_indices = array("q")
    for index, pair in read_usable_pairs():
        if (split := get_split(pair[0])) == "train":
            train_indices.append(index)
        else:
            held_out.setdefault(split, []).append(pair)
    require(bool(train_indices), f"{origin} contains no pair with text on both sides")
    total_count, empty_count, long_count = counts.total(), counts["empty"], counts["long"]

    def get_lines(split: str) -> Iterable[str]:
        """Return the lines of `split`, alternating source and target."""
        train = (pair for _, pair in read_usable_pairs() if get_split(pair[0]) == "train")
        return chain.from_iterable(held_out.get(split) or train)

    fingerprint = repr(sorted((split, source.fingerprint) for split, source in sources.items()))
    corpus, sentences = encode_lines(
        get_lines, fingerprint, 2 * len(train_indices), settings, codec
    )

    splits: dict[str, Any] = {}
    sizes = []
    for split, sides in sentences.items():
        limit = max_length if split == "train" else MAX_SOURCE_TOKENS
        provided = sources.get(split) if split != "train" else None
        indices = _find_short_pairs(sides, limit, provided)
        require(len(indices) > 0, f"every {split} pair has over {limit:,} tokens")
        sizes.append(len(indices))
        long_count += len(sides.lengths) // 2 - len(indices)
        if weights and split == "train":
            indices = indices.repeat(np.fromiter(weights, np.int64)[train_indices][indices])
        pairs = held_out.get(split, [])
        splits[split] = _build_split(getattr(corpus, split), sides, indices, pairs, bleu_tokenizer)

    message = (
        "{:,} / {:,} / {:,} pairs (train / valid / test); ".format(*sizes)
        + f"dropped from {total_count:,}: {empty_count:,} with an empty side, "
        f"and {long_count:,} of over {max_length} tokens"
    )
    return join_splits(corpus, splits, sources, message)


def join_splits(
    corpus: EncodedCorpus, splits: dict[str, Any], sources: dict[str, Source], message: str
) -> EncodedCorpus:
    """Return `corpus` with the paired `splits` of `sources`, which `message` describes."""
    unused = {"held_out": "the corpus has its own validation and test splits"}
    unused = unused if len(sources) == len(SPLITS) else {}
    messages = (*sources["train"].messages, message)
    return replace(corpus, messages=messages, unused_settings=unused, **splits)


def encode_pairs(source: Source, codec: Codec, bleu_tokenizer: str | None) -> PairedSplit:
    """Encode all of `source` with an existing `codec`, as a held-out split."""
    pairs = read_all_pairs(source)
    lines = source._replace(read=lambda: [chain.from_iterable(pairs)], is_prose=False)
    split, _, _ = encode_source(lines, _LAYOUT, codec, keep_lines=True)
    sides = Sentences.from_ids(split.ids[1:])
    indices = _find_short_pairs(sides, MAX_SOURCE_TOKENS, source)
    return _build_split(split, sides, indices, pairs, bleu_tokenizer)


def _find_short_pairs(sides: Sentences, limit: int, provided: Source | None) -> IndexArray:
    """Return the indices of the pairs within `limit` tokens. A `provided` split must lose none."""
    keep_mask = sides.lengths.reshape(-1, 2).max(1) - 1 <= limit
    if provided and not keep_mask.all():
        raise UserError(f"{provided.name} has a sentence of over {limit:,} tokens")
    return np.flatnonzero(keep_mask)


def _build_split(
    split: Split, sides: Sentences, indices: IndexArray, pairs: list[Pair], tokenizer: str | None
) -> PairedSplit:
    return PairedSplit(
        ids=split.ids,
        overlap=split.overlap,
        sources=sides[2 * indices],
        targets=sides[2 * indices + 1],
        source_indices=np.arange(len(indices)),
        references=tuple((pairs[index][1],) for index in indices) if pairs else (),
        bleu_tokenizer=tokenizer,
    )


def read_all_pairs(source: Source) -> list[Pair]:
    """Return the cleaned pairs of the held-out `source` that have any text."""
    pairs = [(clean_text(left), clean_text(right)) for left, right in source.read()]
    pairs = list(filter(any, pairs))
    require(bool(pairs), f"{source.name} contains no text")
    if any(len(side) > MAX_SENTENCE_CHARACTERS for pair in pairs for side in pair):
        raise UserError(
            f"{source.name} has a sentence of over {MAX_SENTENCE_CHARACTERS:,} characters"
        )
    return pairs
