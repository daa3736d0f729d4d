"""Read user text: the lines of a text file, or the cells of a table.

The suffix, the header and the user's options decide the format. The other rows never do.
"""

import codecs
import csv
import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple, TypeAlias

from rnnlab.errors import UserError, require
from rnnlab.system import files
from rnnlab.system.files import get_uncompressed_suffix

Text: TypeAlias = str | Path | Iterable[str]
_NumberedLines: TypeAlias = Iterator[tuple[int, str]]
Records: TypeAlias = Iterator[tuple["LineLocation", dict[str, Any]]]

JSON_SUFFIXES = {".jsonl", ".ndjson", ".json"}
TABLE_SUFFIXES = {".csv", ".tsv", ".parquet", *JSON_SUFFIXES}

_MARKUP_SUFFIX = re.compile(r"\.(srt|vtt|sbv|ass|conll[ux]?|tmx|sgm|xml|html?|rtf|pdf|docx?|xlsx?)")
_TEXT_COLUMNS = ("text", "sentence")
_NON_TEXT_COLUMNS = ("id", "index", "item", "label")
_HEADER_SEARCH_LINES = 20
_MAX_CELL_CHARACTERS = 1 << 30
_LINE_END = re.compile(r"\r\n?|\n")
_ESCAPED_CELL = re.compile(r'""|"[^"]*+(""[^"]*+)++"')


@dataclass(frozen=True)
class FileFormat:
    prefix: ClassVar[str] = "data."  # precedes these settings' names in error messages

    encoding: str = "utf-8"  # the files' text encoding
    column: str | None = None  # a table's text column, by name or number; None: found by name
    separator: str | None = None  # the column delimiter; None: the header's, or by suffix
    quoting: Literal["csv", "none"] | None = None  # whether cells may be quoted; None: by suffix
    split_column: str | None = "split"  # the column, if a table has it, that names each row's split

    def __post_init__(self) -> None:
        try:
            codecs.lookup(self.encoding)
        except LookupError as error:
            raise UserError(f"{self.prefix}encoding: {error}") from error
        if len(self.delimiter or ",") != 1:
            raise UserError(f"{self.prefix}separator must be one character, got {self.separator!r}")

    @property
    def delimiter(self) -> str | None:
        return "\t" if self.separator in ("\\t", "tab") else self.separator

    def read_lines(self, path: Path | None) -> Iterator[str]:
        """Yield the decoded lines of `path`, or of standard input for None."""
        return files.read_lines(_refuse_markup(path), self.encoding, f"{self.prefix}encoding")

    def read_prose(self, path: Path) -> Iterator[str]:
        """Yield the lines of the running text at `path`, in which a CR also ends a line."""
        setting = f"{self.prefix}encoding"
        for block in files.read_blocks(_refuse_markup(path), self.encoding, 1 << 16, setting):
            yield from block.removesuffix("\n").split("\n")


def _refuse_markup(path: Path | None) -> Path | None:
    if path and (match := _MARKUP_SUFFIX.fullmatch(get_uncompressed_suffix(path))):
        hint = "convert it to plain text, or rename it to .txt to read its markup too"
        name = "CoNLL-U" if match[1] == "conllu" else match[1].upper()
        raise UserError(f"{path} is in {name} format; {hint}")
    return path


class LineLocation(NamedTuple):
    path: Path | str | None
    line: int

    def __str__(self) -> str:
        return f"{self.path or 'standard input'}, line {self.line}"


def is_table(path: Path | None, file_format: FileFormat, names: Sequence[str] = ()) -> bool:
    """Return whether `path` is a table: by suffix, by option, or by a header that has `names`."""
    has_option = any((file_format.column, file_format.separator, file_format.quoting))
    if has_option or (path and get_uncompressed_suffix(path) in TABLE_SUFFIXES):
        return True
    # Spreadsheets save tab-separated tables as .txt. A pipe cannot be read twice.
    cells = []
    with suppress(UserError):  # reported by the reader, unless that takes any bytes
        cells = (
            next(file_format.read_lines(path), "").split("\t") if path and path.is_file() else []
        )
    return len(cells) > 1 and find_column(cells, names or _TEXT_COLUMNS) is not None


def read_texts(path: Path | None, file_format: FileFormat) -> Iterator[str]:
    """Yield the lines of the text file `path`, or of each cell in a table's text column."""
    if not is_table(path, file_format):
        return file_format.read_lines(path)
    return chain.from_iterable(map(split_lines, read_cells(path, file_format)))


def iter_lines(text: Text) -> Iterable[str]:
    """Return the lines of `text`: a string, a path, or an iterable of sentences."""
    if isinstance(text, os.PathLike):
        return read_texts(Path(text), FileFormat())
    return files.split_aligned_lines(text) if isinstance(text, str) else text


def read_cells(path: Path | None, file_format: FileFormat) -> Iterator[str]:
    """Yield the cells of the text column of the table at `path`."""
    return (text for (text,), _ in read_rows(path, file_format, get_text_column_names(file_format)))


def split_lines(cell: str) -> list[str]:
    """Split `cell` at CR, LF and CRLF only, ignoring one trailing line break."""
    return _LINE_END.split(cell.removesuffix("\n").removesuffix("\r"))


def get_text_column_names(file_format: FileFormat) -> Sequence[str]:
    """Return the accepted names of the text column under `file_format`."""
    return [file_format.column] if file_format.column else _TEXT_COLUMNS


def read_rows(
    path: Path | None, file_format: FileFormat, *columns: Sequence[str]
) -> Iterator[tuple[list[str], dict[str, Any]]]:
    """Yield the result of `select_columns` for the table at `path`."""
    return select_columns(read_records(path, file_format, columns[0]), file_format, *columns)


def select_columns(
    records: Records, file_format: FileFormat, *columns: Sequence[str]
) -> Iterator[tuple[list[str], dict[str, Any]]]:
    """Yield each record's text in `columns`, each a list of accepted names, and its other cells."""
    for _, row, keys in resolve_columns(records, file_format, *columns):
        texts = ["" if row[key] is None else str(row[key]) for key in keys]
        yield texts, {key: cell for key, cell in row.items() if key not in keys}


def resolve_columns(
    records: Records, file_format: FileFormat, *columns: Sequence[str]
) -> Iterator[tuple[LineLocation, dict[str, Any], list[str]]]:
    """Yield each of `records` with the keys of its text `columns`, which all must share."""
    keys: list[str] = []
    previous_header = None
    for location, row in records:
        if isinstance(row.get("translation"), dict):  # the hub nests the languages
            row = row | row["translation"]
        if (header := list(row)) != previous_header:
            selected = [_choose_column(location, file_format, header, names) for names in columns]
            require(
                keys in ([], selected), f"{location}: expected the columns {keys}, got {header}"
            )
            keys, previous_header = selected, header
        for key in keys:
            if isinstance(row[key], list | dict | bytes):
                raise UserError(f"{location}: {key!r} does not contain text")
        yield location, row, keys


def find_column(header: Sequence[str], names: Sequence[str]) -> str | None:
    """Return the cell of `header` that has one of `names`, ignoring case and word separators."""
    by_words = {tuple(re.split(r"[\s_-]+", cell.strip().lower())): cell for cell in header[::-1]}
    for name in names:
        words = tuple(re.split(r"[\s_-]+", name.strip().lower()))
        if name in header or words in by_words:
            return name if name in header else by_words[words]
    return None


def _choose_column(
    location: LineLocation, file_format: FileFormat, header: list[str], names: Sequence[str]
) -> str:
    if (key := find_column(header, names)) is not None:
        return key
    if names is _TEXT_COLUMNS and len(header) == 1 and not find_column(header, _NON_TEXT_COLUMNS):
        return header[0]
    hint = f"; set {file_format.prefix}column" * (names == get_text_column_names(file_format))
    raise UserError(f"{location}: there is no column {names[0]!r}, only {header}{hint}")


def read_records(path: Path | None, file_format: FileFormat, names: Sequence[str]) -> Records:
    """Yield the rows of the table at `path`, whose header has one of `names`, as dicts."""
    suffix = get_uncompressed_suffix(path) if path else ""
    if path and suffix == ".parquet":
        return _read_parquet(path)
    lines = enumerate(file_format.read_lines(path), 1)
    first = next((entry for entry in lines if entry[1].strip()), None)
    if first is None:
        return iter(())
    is_object = first[1].lstrip().startswith("{") and not names[0].isdigit()
    if suffix in JSON_SUFFIXES or (suffix not in TABLE_SUFFIXES and is_object):
        return read_json_rows(path, (line for _, line in chain([first], lines)), first[0])
    return _read_delimited(path, file_format, chain([first], lines), names)


def read_json_rows(path: Path | None, lines: Iterator[str], first_number: int = 1) -> Records:
    """Parse `lines` as JSON Lines, or as one indented object or list if `path` is a .json file."""
    is_json_file = path is not None and get_uncompressed_suffix(path) == ".json"
    for number, line in enumerate(lines, first_number):
        if not (line := line.strip().removeprefix("\ufeff")):
            continue
        is_whole = is_json_file and line[0] + line[-1] != "{}"
        try:
            parsed = json.loads("\n".join([line, *lines]) if is_whole else line)
        except json.JSONDecodeError as error:
            location = LineLocation(path, number + error.lineno - 1)
            raise UserError(f"cannot read {location}: expected JSON ({error.msg})") from None
        for row in parsed if is_whole and isinstance(parsed, list) else [parsed]:
            if not isinstance(row, dict):
                raise UserError(f"cannot read {LineLocation(path, number)}: expected a JSON object")
            yield LineLocation(path, number), row


def iter_arrow_records(origin: Path | str, batches: Iterable[Any]) -> Records:
    """Yield the rows of the Arrow `batches`, which come from `origin`."""
    rows = (row for batch in batches for row in batch.to_pylist())
    return ((LineLocation(origin, number), row) for number, row in enumerate(rows, 1))


def _read_parquet(path: Path) -> Records:
    from pyarrow import ArrowException, parquet

    try:
        with files.wrap_read_errors(path, "", ""), parquet.ParquetFile(path) as file:
            yield from iter_arrow_records(path, file.iter_batches(4096))
    except ArrowException as error:
        raise UserError(f"cannot read {path}: {error}") from error


def _read_delimited(
    path: Path | None, file_format: FileFormat, lines: _NumberedLines, names: Sequence[str]
) -> Records:
    delimiter, lines = _find_header(path, file_format, lines, names)
    is_numbered = names[0].isdigit()
    rows = _parse_cells(path, file_format, lines, delimiter, has_header=not is_numbered)
    location, header = next(rows)
    if is_numbered and header != list(map(str, range(len(header)))):  # pandas' default header
        blank_rows = [(LineLocation(path, number), [""]) for number in range(1, location.line)]
        rows = chain(blank_rows, [(location, header)], rows)
        header = [str(column) for column in range(1, len(header) + 1)]
    elif header.count(find_column(header, names) or "") > 1 and not is_numbered:
        raise UserError(f"{location}: the header has the column {names[0]!r} twice")
    for location, cells in rows:
        if len(header) > 1 and not any(map(str.strip, cells)):  # alone, a blank cell is a row
            continue
        if any(map(str.strip, cells[len(header) :])) or (is_numbered and len(cells) != len(header)):
            raise UserError(
                f"cannot read {location}: expected {len(header)} cells, got {len(cells)}; "
                f"quote text that contains {delimiter!r}, or set {file_format.prefix}separator"
            )
        yield location, dict(zip(header, cells, strict=False))


def _parse_cells(
    path: Path | None,
    file_format: FileFormat,
    lines: _NumberedLines,
    delimiter: str,
    has_header: bool,
) -> Iterator[tuple[LineLocation, list[str]]]:
    number, first_line = next(lines)
    suffix = get_uncompressed_suffix(path) if path else ""
    # Tab-separated corpora have no quoting. A spreadsheet's export has, and it has a header.
    is_export = has_header and (suffix != ".tsv" or first_line.startswith('"'))
    default = "csv" if delimiter != "\t" or suffix == ".csv" or is_export else None
    quoting, width = file_format.quoting or default, first_line.count(delimiter) + 1
    reader = csv.reader(
        (f"{line}\n" for _, line in chain([(number, first_line)], lines)),
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if quoting == "csv" else csv.QUOTE_NONE,
        strict=True,
    )
    hint = f"set {file_format.prefix}quoting to csv if its cells are quoted, or else to none"
    location = LineLocation(path, number)
    csv.field_size_limit(max(csv.field_size_limit(), _MAX_CELL_CHARACTERS))
    is_all_quoted = quoting is None and width > 1
    try:
        for cells in reader:
            is_all_quoted = is_all_quoted and all(x[:1] + x[1:][-1:] == '""' for x in cells)
            if quoting is None and _may_be_quoted(cells, width):
                raise UserError(f"{location} can be read in two ways; {hint}")
            yield location, cells or [""]
            location = LineLocation(path, number + reader.line_num)
    except csv.Error:
        raise UserError(f"{location} has an unclosed or unescaped quotation mark; {hint}") from None
    require(not is_all_quoted, f"every cell of {path or 'standard input'} is in quotes; {hint}")


def _may_be_quoted(cells: list[str], width: int) -> bool:
    """Return whether a CSV writer may have quoted a quotation mark, a tab or a line break."""
    quoted = [cell for cell in cells if cell.startswith('"')]
    return bool(quoted) and (len(cells) != width or any(map(_ESCAPED_CELL.fullmatch, quoted)))


def _find_header(
    path: Path | None, file_format: FileFormat, lines: _NumberedLines, names: Sequence[str]
) -> tuple[str, _NumberedLines]:
    """Return the delimiter, and `lines` from the header on, or all if `names` is a number."""
    first, prefix = next(lines), file_format.prefix
    suffix = get_uncompressed_suffix(path) if path else ""
    has_commas = suffix == ".csv" or (not suffix and "\t" not in first[1])
    default, origin = "," if has_commas else "\t", path or "standard input"
    if names[0].isdigit():
        return file_format.delimiter or default, chain([first], lines)
    is_only_column = names is _TEXT_COLUMNS and re.fullmatch(r"\w+", first[1].strip('" '))
    head = []
    for entry in chain([first], islice(lines, _HEADER_SEARCH_LINES)):  # a title may come first
        head.append(entry)
        for delimiter in file_format.delimiter or f"{default},\t;|":
            cells = next(csv.reader([entry[1][:100_000]], delimiter=delimiter), [])
            if find_column(cells, names) is not None:
                message = f"{origin} has its header on line {first[0]} or on line {entry[0]}"
                is_ambiguous = is_only_column and len(cells) == 1 and entry != first
                require(not is_ambiguous, f"{message}; name it with {prefix}column")
                return delimiter, chain([entry], lines)
    if is_only_column:
        return file_format.delimiter or default, chain(head, lines)
    hint = f"; set {prefix}column to its name, or to its number if there is no header"
    raise UserError(
        f"{origin} has no column {names[0]!r}, and begins {first[1][:60]!r}"
        f"{hint * (names == get_text_column_names(file_format))}; "
        f"{prefix}separator sets the delimiter"
    )
