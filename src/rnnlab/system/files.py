"""Read text files, write files atomically, and check output paths."""

import bz2
import gzip
import hashlib
import io
import json
import lzma
import os
import re
import shutil
import sys
import tempfile
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import IO, Any

from rnnlab.errors import UserError, require

_OPENERS: dict[str, Any] = {
    ".gz": partial(gzip.open, compresslevel=3),
    ".bz2": bz2.open,
    ".xz": lzma.open,
}
_RUN_ENTRIES = {"config.yaml", "results.json", "metrics.csv", "evaluations.json", "checkpoints"}
_RUN_ENTRIES |= {"model", "model.json", "text.json", "weights.safetensors", "dynamic"}
_RUN_ENTRIES |= {"sweep.json", "study.db", "provenance.npz"}
_HEAD_BYTES = 1 << 20


def open_bytes(path: Path, mode: str = "rb", like: Path | None = None) -> IO[bytes]:
    """Open `path` with the compression that its suffix, or that of `like`, specifies."""
    return _OPENERS.get((like or path).suffix.lower(), open)(path, mode)


def get_uncompressed_suffix(path: Path) -> str:
    """Return the lowercase suffix of `path`, ignoring a compression suffix."""
    name = Path(path.name.lower())
    return Path(name.stem).suffix if name.suffix in _OPENERS else name.suffix


def is_arpa_name(path: Path) -> bool:
    """Return whether the suffix of `path` is that of an ARPA file, compressed or not."""
    return get_uncompressed_suffix(path) in (".arpa", ".lm")


def is_stream(path: Path) -> bool:
    """Return whether `path` is a pipe, a device or an open file descriptor (/dev/stdout)."""
    is_descriptor = re.match(r"/dev/(std|fd/)|/proc/", str(path)) is not None
    return is_descriptor or (path.exists() and not (path.is_file() or path.is_dir()))


def is_run_directory(path: Path) -> bool:
    """Return whether `path` contains a run, a sweep or a saved model."""
    markers = ("model/text.json", "weights.safetensors", "sweep.json")
    has_run_files = (path / "config.yaml").exists() and (path / "results.json").exists()
    return has_run_files or any((path / marker).exists() for marker in markers)


def list_files(root: Path) -> list[Path]:
    """Return the files under `root` in order, following links. Skip hidden and run directories."""
    files, visited = [], {root.resolve()}
    for parent, children, names in os.walk(root, followlinks=True):
        subdirectories = []
        for child in sorted(children, key=lambda name: (Path(parent, name).is_symlink(), name)):
            path = Path(parent, child)
            if not (child.startswith(".") or path.resolve() in visited or is_run_directory(path)):
                subdirectories.append(child)
                visited.add(path.resolve())
        children[:] = subdirectories
        files += [Path(parent, name) for name in names if not name.startswith(".")]
    return sorted(filter(Path.is_file, files))


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path`, or its symlink target, after an fsync."""
    if is_stream(path):
        with tempfile.NamedTemporaryFile() as buffer:
            yield Path(buffer.name)
            with path.open("ab") as stream:
                shutil.copyfileobj(buffer, stream)
        return
    path = path.resolve() if path.is_symlink() else path
    temporary_path = path.with_name(f".{uuid.uuid4().hex}.{path.name}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield temporary_path
        with temporary_path.open("r+b") as written:
            os.fsync(written.fileno())
        temporary_path.replace(path)
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        if temporary_path.exists():
            temporary_path.unlink()


def write_bytes(path: Path, content: bytes | memoryview) -> None:
    """Write `content` to `path` atomically."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)


def write_json(path: Path, content: Any) -> None:
    """Write `content` to `path` as JSON, atomically."""
    text = json.dumps(content, indent=1, ensure_ascii=False, allow_nan=False)
    write_bytes(path, f"{text}\n".encode())


def read_json(path: Path) -> Any:
    """Return the content of the JSON file at `path`."""
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}") from error


def check_format(version: int, max_version: int, path: Path) -> None:
    """Reject the file at `path` if its format `version` exceeds `max_version`."""
    message = f"{path} was written by a newer rnnlab (format {version}); upgrade to open it"
    require(version <= max_version, message)


@contextmanager
def wrap_read_errors(path: Path | str, encoding: str, setting: str) -> Iterator[None]:
    """Convert read and decode errors for `path` to `UserError`; `setting` sets the encoding."""
    try:
        yield
    except UnicodeError as error:
        message = f"{path} is not valid {encoding} text; give its encoding with {setting}"
        raise UserError(message) from error
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        reason = getattr(error, "strerror", None) or error
        raise UserError(f"cannot read {path}: {reason}") from error


def hash_file(path: Path) -> bytes:
    """Return the SHA-256 digest of the file at `path`, which is read once until it changes."""
    with wrap_read_errors(path, "", ""):
        stat = path.stat()
        require(path.is_file(), f"{path} is a pipe or a device; save its content as a file")
        return _hash_version(path.absolute(), (stat.st_ino, stat.st_size, stat.st_ctime_ns))


@cache
def _hash_version(path: Path, version: tuple[int, ...]) -> bytes:
    with path.open("rb") as content:
        return hashlib.file_digest(content, "sha256").digest()


def split_aligned_lines(text: str, is_whole: bool = True) -> list[str]:
    """Split `text` into the lines that `wc -l` counts. A CR inside a line becomes a space.

    If `text` `is_whole` and has no LF at all, CR ends its lines, as in classic Mac OS.
    """
    if "\r" in text:
        replacement = "\n" if is_whole and "\n" not in text else " "
        text = re.sub(r"\r+\n", "\n", text).replace("\r", replacement)
    return text.removesuffix("\n").split("\n")


def read_lines(
    path: Path | None, encoding: str = "utf-8", setting: str = "--encoding"
) -> Iterator[str]:
    """Yield the lines of `path` (decompressed; stdin if None), as `split_aligned_lines` does."""
    # Do not buffer a terminal or a pipe: its writer waits for the output of each line.
    characters = 1 << 16 if path and path.is_file() else 0
    for index, block in enumerate(read_blocks(path, encoding, characters, setting, "\n")):
        yield from split_aligned_lines(block, is_whole=index == 0)


def read_blocks(
    path: Path | None,
    encoding: str,
    characters: int = 1 << 22,
    setting: str = "--encoding",
    newline: str | None = None,
) -> Iterator[str]:
    """Yield the text of `path` in blocks of whole lines, each just over `characters` long."""
    path = None if path == Path("-") else path
    name, line_number = path or "standard input", 1
    with (
        wrap_read_errors(name, encoding, setting),
        open_bytes(path) if path else open(sys.stdin.fileno(), "rb", closefd=False) as raw,
    ):
        text = io.TextIOWrapper(raw, encoding, newline=newline)
        while block := text.read(characters) + text.readline():
            if "\0" in block:
                line_number += block.count("\n", 0, block.index("\0"))
                hint = f"remove it, or for UTF-16 text set {setting}"
                raise UserError(f"{name}, line {line_number:,} has a NUL character; {hint}")
            line_number += block.count("\n")
            yield block.removeprefix("\ufeff")


def check_output_path(path: Path, *signatures: bytes) -> None:
    """Reject an output `path` that is part of a run or would overwrite an unrelated file.

    It may be new, empty, a pipe, a device, or a previous output of the same type, which is a
    file that has all `signatures` near its start.
    """
    if is_stream(path):
        return
    target = path.resolve()
    for ancestor in (target, *target.parents):
        if ancestor.name in _RUN_ENTRIES and is_run_directory(ancestor.parent):
            raise UserError(f"{path} belongs to the run in {ancestor.parent}; choose another file")
    require(not target.is_dir(), f"{path} is a directory; name a file")
    if target.exists() and target.stat().st_size:
        try:
            with open_bytes(path) as file:
                head = file.read(_HEAD_BYTES)
        except Exception:  # each compression format raises different errors
            head = b""
        message = f"{path} exists and is not a previous output of this type; choose another file"
        require(all(signature in head for signature in signatures), message)
