"""The pipeline from sources to a cached corpus. Only the word types are kept in memory."""

import hashlib
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import regex
from filelock import FileLock

from rnnlab.data import encoded, overlap, raw_bytes
from rnnlab.data.cache import create_temporary_directory, get_cache_directory
from rnnlab.data.codec import Codec, ConventionName
from rnnlab.data.encoded import EncodedCorpus, Split
from rnnlab.data.id_files import write_ids
from rnnlab.data.sentences import UNSPACED_SCRIPT, SentenceFile, TextLayout
from rnnlab.data.split_discovery import SPLITS, Source
from rnnlab.data.tokenization import Tokenization, learn_codec
from rnnlab.data.tokenizers import ByteTokenizer, WhitespaceTokenizer, WordTokenizer
from rnnlab.system.files import write_json

_SAMPLE_TOKENS = 20_000

# Increment this when the same text and settings would produce different ids.
_PIPELINE_VERSION = 5


def prepare_corpus(
    sources: dict[str, Source],
    layout: TextLayout,
    settings: Tokenization,
    convention: ConventionName | None = None,
    codec: Codec | None = None,
) -> EncodedCorpus:
    """Encode and cache `sources`. Missing splits are taken from the end of the training text.

    `convention` is the normalization that the text already follows. A missing `codec` is learned.
    """
    tokenizer = codec.tokenizer if codec else settings.build_tokenizer()
    word_list = None if codec else settings.load_word_list(tokenizer)
    texts = sorted((name, source.fingerprint) for name, source in sources.items())
    codec_json = codec.to_json() if codec else word_list
    is_defined = settings.is_from_file or isinstance(tokenizer, WordTokenizer)
    definition = tokenizer.definition() if is_defined else None
    key = repr((_PIPELINE_VERSION, texts, layout, settings, convention, codec_json, definition))
    # A custom tokenizer may have been edited, so it always runs and its output is the cache key.
    corpus = EncodedCorpus.open(_get_cache_path(key)) if tokenizer.is_built_in() else None
    if corpus is None:
        with create_temporary_directory() as temporary:
            (staging := temporary / "corpus").mkdir()
            if type(tokenizer) is ByteTokenizer:
                codec = Codec(tokenizer, raw_bytes.VOCABULARY)
                metadata = raw_bytes.write_splits(sources, settings.held_out, staging)
            else:
                files, metadata = _write_splits(sources, layout, settings.held_out, staging)
                if codec is None:
                    train = files.pop("train")
                    codec, metadata["train"] = learn_codec(
                        train, tokenizer, settings, word_list, staging
                    )
                    learned = convention if type(tokenizer) is WhitespaceTokenizer else None
                    keeps_blank_lines = layout.keep_blank_lines
                    codec = replace(codec, convention=learned, keeps_blank_lines=keeps_blank_lines)
                _encode_files(files, metadata, codec, convention, staging)
            words, metadata["codec"] = codec.vocabulary.words, codec.to_json()
            metadata["fingerprint"] = encoded.compute_corpus_fingerprint(staging, words)
            write_json(staging / "corpus.json", metadata)
            if not tokenizer.is_built_in():
                key = (staging / "corpus.json").read_text("utf-8")
            directory = _get_cache_path(key)
            with FileLock(directory.with_suffix(".lock")):  # another process may have built it
                while (corpus := EncodedCorpus.open(directory)) is None:
                    shutil.rmtree(directory, ignore_errors=True)
                    staging.rename(directory)
    messages = [message for source in sources.values() for message in source.messages]
    return replace(corpus, messages=(*messages, *corpus.messages))


def _get_cache_path(key: str) -> Path:
    return get_cache_directory() / "corpora" / hashlib.sha256(key.encode()).hexdigest()[:20]


def encode_source(
    source: Source, layout: TextLayout, codec: Codec, keep_lines: bool
) -> tuple[Split, overlap.TextHashes, str]:
    """Encode `source` with `codec`. Return the split, its hashes and its segmentation unit."""
    if codec.is_lossless:
        return *raw_bytes.encode_bytes(*raw_bytes.read_bytes(source)), "line"
    with create_temporary_directory() as directory:
        text = SentenceFile.write(source, layout, directory / "text", keep_lines)
        metadata = _write_codec_ids(text, codec, directory / "ids")
        split = Split(np.fromfile(directory / "ids", np.int32), **metadata)
        return split, overlap.hash_text(text.read_sentences()), text.segmenter.unit


def _write_splits(
    sources: dict[str, Source], layout: TextLayout, held_out: float, directory: Path
) -> tuple[dict[str, SentenceFile], dict[str, Any]]:
    """Write each split's hashes in `directory` and its sentences beside it, with metadata."""
    parent = directory.parent
    files = {name: SentenceFile.write(sources[name], layout, parent / name) for name in sources}
    messages = []
    if book_count := sum(file.book_count for file in files.values()):
        messages.append(f"Project Gutenberg headers and licenses removed: {book_count}")
    byte_count = int(files["train"].end * held_out)
    for name in ("test", "valid"):
        if name not in files and not held_out:
            files[name] = replace(files["train"], end=files["train"].start)
        elif name not in files:
            files["train"], files[name] = files["train"].split_tail(byte_count)

    segmenter, unused = files["train"].segmenter, {}
    if segmenter.unwrap:
        unused["keep_blank_lines"] = "blank lines separate the paragraphs of this text"
    if len(sources) == len(SPLITS) and sources["train"].is_prose:  # pairs arrive already split
        unused["held_out"] = "the corpus has its own validation and test splits"
    metadata: dict[str, Any] = {"unit": segmenter.unit, "notes": messages, "unused": unused}
    hashes = {name: overlap.hash_text(files[name].read_sentences()) for name in files}
    index = overlap.build_index(hashes.pop("train")["hash"])
    for name in ("valid", "test"):
        sentences = hashes[name][hashes[name]["length"] > 0]
        fraction = overlap.compute_overlap(sentences, index)
        # A split that consists only of duplicates is retained, and its overlap is reported.
        if name not in sources and 0 < fraction < 1:
            messages.append(f"removed {fraction:.1%} of the {name} text as training duplicates")
            files[name] = files[name].remove_sentences(overlap.find_duplicates(sentences, index))
            hashes[name] = overlap.hash_text(files[name].read_sentences())
        metadata[name] = {"overlap": overlap.compute_overlap(hashes[name], index)}
    np.savez(directory / "hashes.npz", train=index, valid=hashes["valid"], test=hashes["test"])
    return files, metadata


def _encode_files(
    files: dict[str, SentenceFile],
    metadata: dict[str, Any],
    codec: Codec,
    convention: ConventionName | None,
    directory: Path,
) -> None:
    # A convention applies to raw text only; its source corpus already follows it.
    codec = replace(codec, convention=None) if codec.convention == convention else codec
    for name, file in files.items():
        metadata.setdefault(name, {}).update(
            _write_codec_ids(file, codec, directory / f"{name}.ids")
        )


def _write_codec_ids(sentences: SentenceFile, codec: Codec, file: Path) -> dict[str, Any]:
    by_word = codec.splits_at_spaces and not codec.convention  # which depends on a word's position
    return write_ids(sentences, codec.encode, by_word, file)


def get_tokenizer_warning(corpus: EncodedCorpus) -> str | None:
    """Return a warning if the word-level tokenizer of `corpus` does not suit its text."""
    tokenizer, train = corpus.codec.tokenizer, corpus.train
    if tokenizer.is_subword:
        return None
    name = tokenizer.registered_name
    alternatives = "data.tokenizer=char or data.tokenizer=bpe"
    words = corpus.codec.vocabulary.decode(train.ids[:_SAMPLE_TOKENS].tolist())
    unspaced_count = sum(bool(regex.search(f"{UNSPACED_SCRIPT}{{5}}", word)) for word in words)
    token_length = (train.characters or 0) / len(train)
    if unspaced_count > 0.1 * len(words) or token_length > 12:
        return f"the {name} tokenizer finds few word breaks in this text; set {alternatives}"
    if (oov_rate := corpus.valid.oov_count / max(1, len(corpus.valid))) > 0.25:
        problem = f"with the {name} tokenizer {oov_rate:.0%} of the validation text is unknown"
        return f"{problem}; {alternatives} may fit better"
    return None
