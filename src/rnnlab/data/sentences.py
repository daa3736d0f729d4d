"""Segment documents into sentences and store them on disk."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, groupby, islice, pairwise
from pathlib import Path
from typing import Literal, TypeAlias

import regex

from rnnlab.data.split_discovery import Documents, Source
from rnnlab.data.tokenizers import clean_text
from rnnlab.errors import UserError, require

Unit: TypeAlias = Literal["auto", "line", "paragraph", "sentence"]

MAX_SENTENCE_CHARACTERS = 20_000
NEW_DOCUMENT = "\f"  # prefixes a document's first line; `clean_text` removes other form feeds

UNSPACED_SCRIPT = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\u3001\u3002\u30fc]"
_WRAP_IN_UNSPACED = regex.compile(rf"(?<={UNSPACED_SCRIPT})\n(?={UNSPACED_SCRIPT})")
_ABBREVIATIONS = "Mr|Mrs|Ms|Dr|Prof|St|Jr|Sr|Mt|Gen|Col|Capt|Rev|Messrs|No|vs|etc|mr|mrs|ms|dr"
_SPACED_BOUNDARY = rf"""
    (?:[!?\u0964]|\.(?<!\b(?:{_ABBREVIATIONS}|[\p{{L}}--I])\.))  # not a title or an initial
    ["'\u201d\u2019)\]_]*\K\s
    (?=["'\u201c\u2018(\[_]*[\p{{Lu}}\p{{Lo}}](?<!\sN(?!\w)))     # a lone N is a number
"""
# Repeated punctuation and closing quotes are one boundary.
_UNSPACED_END = r"[\u3002\uff01\uff1f][\u3002\uff01\uff1f!?\u2026\p{Pe}\p{Pf}]*+"
_BOUNDARY = regex.compile(rf"{_SPACED_BOUNDARY} | {_UNSPACED_END}\K\s?(?=\S)", regex.X | regex.V1)
_LINES_PER_CHUNK = 1_000
_BYTES_PER_BLOCK = 1 << 16
_SAMPLE_LINES = 2_000
_MAX_HEADER_LINES = 600  # before the text of a Project Gutenberg book
_BOOK_MARKER = re.compile(r"\s*\*\*\* ?(START|END) OF")
# A model does not predict the spaces and markers that cleaning removes. Where they are over this
# fraction of the text, its bits per character would not be that of the file.
_MAX_REMOVED_FRACTION = 0.02


@dataclass(frozen=True)
class Segmenter:
    unit: Literal["line", "paragraph", "sentence"]
    unwrap: bool = False
    keep_blank_lines: bool = False

    @classmethod
    def from_sample(
        cls, sample: list[str], unit: Unit, keep_blank_lines: bool = False
    ) -> "Segmenter":
        """Build a segmenter for `unit`, inferring `auto` and hard wrapping from `sample`."""
        lines = [clean_text(line[:MAX_SENTENCE_CHARACTERS]) for line in sample]
        if unit == "auto":
            boundary_count = sum(bool(_BOUNDARY.search(line)) for line in lines)
            unit = "sentence" if boundary_count > 0.1 * sum(map(bool, lines)) else "line"
        unwrap = unit == "paragraph" or (unit == "sentence" and _is_hard_wrapped(lines))
        return cls(unit, unwrap, keep_blank_lines)

    def __call__(self, lines: Iterable[str]) -> Iterator[str]:
        cleaned = map(clean_text, lines)
        if self.unwrap:
            paragraphs = (group for has_text, group in groupby(cleaned, bool) if has_text)
            units: Iterable[str] = chain.from_iterable(map(self._unwrap_paragraph, paragraphs))
        elif self.unit == "sentence":
            units = (unit for line in cleaned for unit in _BOUNDARY.splititer(line))
        else:
            units = cleaned
        for unit in units:
            if len(unit) > MAX_SENTENCE_CHARACTERS:
                yield from _split_long_text(unit)
            elif unit or self.keep_blank_lines:
                yield unit

    def _unwrap_paragraph(self, paragraph: Iterator[str]) -> Iterator[str]:
        """Join and segment the lines of `paragraph` in chunks, since it may be a whole file."""
        remainder = ""
        while chunk := list(islice(paragraph, _LINES_PER_CHUNK)):
            text = "\n".join([remainder, *chunk] if remainder else chunk)
            text = (text if text.isascii() else _WRAP_IN_UNSPACED.sub("", text)).replace("\n", " ")
            units = _BOUNDARY.split(text) if self.unit == "sentence" else [text]
            *overflow, remainder = _split_long_text(units.pop())
            yield from (*units, *overflow)
        yield remainder


def _is_hard_wrapped(lines: list[str]) -> bool:
    """Return whether `lines` fill a narrow column, except where they end a paragraph."""
    lengths = sorted(len(line) for line, following in pairwise(lines) if line and following)
    if not lengths:
        return False
    column = lengths[len(lengths) * 9 // 10]
    return column <= 160 and lengths[len(lengths) * 4 // 10] >= 0.75 * column


def _split_long_text(text: str) -> Iterator[str]:
    """Split `text` into pieces of up to `MAX_SENTENCE_CHARACTERS`, at spaces if possible."""
    start = 0
    while len(text) - start > MAX_SENTENCE_CHARACTERS:
        limit = start + MAX_SENTENCE_CHARACTERS
        space = text.rfind(" ", start, limit + 1)
        yield text[start : limit if space < 0 else space]
        start = limit if space < 0 else space + 1
    yield text[start:]


@dataclass(frozen=True)
class TextLayout:
    """How sentences and documents are marked in the text."""

    unit: Unit = "auto"  # the text unit that each end-of-sentence token follows
    keep_blank_lines: bool = False  # count a blank line as a sentence
    document_start: str | None = None  # a regular expression; None: each file or row is a document

    def __post_init__(self) -> None:
        try:
            re.compile(self.document_start or "")
        except re.error as error:
            setting = f"data.document_start={self.document_start!r}"
            raise UserError(f"{setting} is not a regular expression: {error}") from error


@dataclass(frozen=True)
class SentenceFile:
    file: Path
    start: int
    end: int
    origin: str
    segmenter: Segmenter
    book_count: int = 0  # from Project Gutenberg, whose header and license were removed
    character_ratio: float | None = 1.0  # characters in the source for each one in `file`

    @classmethod
    def write(
        cls, source: Source, layout: TextLayout, file: Path, keep_lines: bool = False
    ) -> "SentenceFile":
        """Segment `source` into `file`. With `keep_lines`, `auto` splits only wrapped prose."""
        books: list[str] = []

        def read_documents() -> Documents:
            books.clear()
            if not source.is_prose:
                return source.read()
            return (_strip_boilerplate(document, books) for document in source.read())

        unit = layout.unit
        sample = list(islice(chain.from_iterable(read_documents()), _SAMPLE_LINES))
        segmenter = Segmenter.from_sample(sample, unit, layout.keep_blank_lines)
        if keep_lines and unit == "auto" and not _is_prose(segmenter, sample):
            segmenter = replace(segmenter, unit="line", unwrap=False)
        heading = re.compile(layout.document_start) if layout.document_start else None
        has_text, source_size, size = False, 0, 0

        def count_characters(line: str) -> str:
            nonlocal source_size
            source_size += len(line) + 1
            return line

        with file.open("w", encoding="utf-8", newline="\n") as output:
            for document in read_documents():
                for position, sentence in enumerate(segmenter(map(count_characters, document))):
                    is_first = heading.search(sentence) if heading else position == 0
                    output.write(f"{NEW_DOCUMENT if is_first else ''}{sentence}\n")
                    has_text, size = has_text or bool(sentence), size + len(sentence) + 1
        require(has_text, f"{source.name} contains no text")
        ratio = source_size / size if size >= (1 - _MAX_REMOVED_FRACTION) * source_size else None
        return cls(file, 0, file.stat().st_size, source.name, segmenter, len(books), ratio)

    def read_blocks(self, block_size: int = _BYTES_PER_BLOCK) -> Iterator[str]:
        """Yield the text in blocks of whole lines, of about `block_size` bytes."""
        with self.file.open("rb") as stream:
            stream.seek(self.start)
            while (size := self.end - stream.tell()) > 0:
                yield (stream.read(min(size - 1, block_size)) + stream.readline()).decode()

    def read_lines(self) -> Iterator[str]:
        """Yield the sentences, with the prefix `NEW_DOCUMENT` where a document starts."""
        return chain.from_iterable(block[:-1].split("\n") for block in self.read_blocks())

    def read_sentences(self) -> Iterator[str]:
        """Yield the sentences without document markers."""
        blocks = (block[:-1].replace(NEW_DOCUMENT, "") for block in self.read_blocks())
        return chain.from_iterable(block.split("\n") for block in blocks)

    def split_tail(self, size: int) -> tuple["SentenceFile", "SentenceFile"]:
        """Split into a head and a tail of at least `size` bytes, at a sentence boundary."""
        latest = self.end - max(size, 1)
        earliest = max(self.start, latest - 4 * MAX_SENTENCE_CHARACTERS - 2)
        with self.file.open("rb") as stream:
            stream.seek(earliest)
            boundary = earliest + stream.read(max(0, latest - earliest)).rfind(b"\n") + 1
        if boundary <= self.start:
            raise UserError(
                f"{self.origin} has too few sentences to split into training, validation and "
                "test text; set data.valid and data.test, or a smaller data.unit"
            )
        return replace(self, end=boundary), replace(self, start=boundary)

    def remove_sentences(self, mask: Iterable[bool]) -> "SentenceFile":
        """Copy the sentences to a new file, without those for which `mask` is true."""
        file, prefix = self.file.with_name(f"{self.file.name}.{self.start}"), ""
        with file.open("w", encoding="utf-8", newline="\n") as output:
            for line, is_removed in zip(self.read_lines(), mask, strict=True):
                prefix = NEW_DOCUMENT if line.startswith(NEW_DOCUMENT) else prefix
                if not is_removed:
                    output.write(f"{prefix}{line.removeprefix(NEW_DOCUMENT)}\n")
                    prefix = ""
        return replace(self, file=file, start=0, end=file.stat().st_size)


def _is_prose(segmenter: Segmenter, sample: list[str]) -> bool:
    """Return whether `sample` is wrapped prose, rather than sentences of similar length."""
    lines = [line.rstrip() for line in sample if line.strip()]
    wrapped_count = sum(line[-1].isalnum() or line[-1] in ",;\u3001\uff0c" for line in lines)
    return segmenter.unwrap and wrapped_count > 0.3 * len(lines)


def _strip_boilerplate(document: Iterable[str], books: list[str]) -> Iterator[str]:
    """Yield `document` without Project Gutenberg boilerplate. Append START lines to `books`."""
    lines = iter(document)
    head = list(islice(lines, _MAX_HEADER_LINES))
    if not any(marker[1] == "START" for marker in filter(None, map(_BOOK_MARKER.match, head))):
        yield from chain(head, lines)
        return
    is_inside = False
    for line in chain(head, lines):
        if marker := _BOOK_MARKER.match(line):
            if is_inside := marker[1] == "START":
                books.append(line)
        elif is_inside:
            yield line
