"""The shards in a directory or in a hub data set, and `Source`, which reads one split."""

import hashlib
import re
from collections.abc import Callable, Sequence
from dataclasses import fields
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from rnnlab.data import table_reader
from rnnlab.data.split_discovery import (
    SPLITS,
    Documents,
    Shard,
    ShardFinder,
    Source,
    discover_splits,
    format_names,
    infer_split_name,
)
from rnnlab.data.table_reader import TABLE_SUFFIXES, FileFormat, Records
from rnnlab.errors import UserError, format_error, require
from rnnlab.system.files import (
    get_uncompressed_suffix,
    hash_file,
    list_files,
    open_bytes,
    wrap_read_errors,
)

MAX_SOURCE_BYTES = 16 << 30

_TEXT_SUFFIXES = {".txt", ".text", ".tokens", ".raw", ".md", ".rst", *TABLE_SUFFIXES}
_FILE_TYPE = re.compile(rf"({'|'.join(map(re.escape, _TEXT_SUFFIXES))})?(\.(gz|bz2|xz))?$", re.I)
_METADATA_FILE = re.compile(
    r"(readme|licen[cs]e|copying|citation|requirements|dataset_(info|infos|dict))(\.\w+)*", re.I
)
_PATH_KEYS = ("path", *SPLITS)
_HUB_SPLIT = re.compile("train(ing)?|valid(ation)?|val|dev|test")


def load_sources(
    find_shards: ShardFinder,
    read_shard: Callable[[Shard], Documents],
    path: str | None,
    split_paths: dict[str, list[str]],
    settings: Any,
) -> dict[str, Source]:
    """Return a source for each split that is discovered. `settings` is a dataclass of options."""
    splits, messages = discover_splits(find_shards, path, split_paths, settings.split_column)
    if "train" in splits:
        _check_table_settings([*chain(*splits.values())], settings)
    options = [getattr(settings, f.name) for f in fields(settings) if f.name not in _PATH_KEYS]

    def read_split(split: str) -> Documents:
        return chain.from_iterable(map(read_shard, splits[split]))

    sources: dict[str, Source] = {}
    for split in filter(splits.__contains__, SPLITS):
        name = format_names(split_paths.get(split) or (splits[split] if sources else [path]))
        files = [file for shard in splits[split] for file in shard.files]
        check_size(name, sum(file.stat().st_size for file in set(files)))
        contents = [(hash_file(file), file.suffixes[-2:]) for file in files]
        versions = [(s.version, s.label, bool(s.read_records)) for s in splits[split]]
        digest = hashlib.sha256(repr((options, contents, versions)).encode()).hexdigest()
        notes = () if sources else tuple(messages)
        is_plain = all(len(s.files) == 1 and not s.read_records for s in splits[split])
        read_bytes = partial(map, _read_file, files) if is_plain else None
        sources[split] = Source(name, digest, partial(read_split, split), notes, True, read_bytes)
    return sources


def _read_file(path: Path) -> bytes:
    with wrap_read_errors(path, "", ""), open_bytes(path) as file:
        return file.read()


def _check_table_settings(shards: list[Shard], settings: Any) -> None:
    if settings.split_column not in (None, "split") and all(s.label is None for s in shards):
        raise UserError(f"data.split_column={settings.split_column}: no table has that column")
    has_table = any(shard.files and shard.read_records for shard in shards)
    for name in () if has_table else ("separator", "quoting"):
        require(
            not getattr(settings, name, None), f"data.{name} has no effect without a table file"
        )


def check_size(name: str, size: int) -> None:
    """Refuse the split `name` if its `size` in bytes is over the limit."""
    message = f"{name} is {size / 2**30:.1f} GiB; the limit is {MAX_SOURCE_BYTES >> 30} GiB"
    require(size <= MAX_SOURCE_BYTES, message)


def list_data_files(path: Path) -> tuple[list[Path], list[Path]]:
    """Return the files at or under `path` that may hold data, and all files there."""
    require(path.exists(), f"{path} does not exist")
    if not path.is_dir():
        require(path.is_file(), f"{path} is a pipe or a device; save its text as a file")
        return [path], [path]
    files = list_files(path)
    return [file for file in files if not _METADATA_FILE.fullmatch(file.name)], files


def build_shard(
    root: Path, file: Path, file_format: FileFormat, names: Sequence[str] | None
) -> Shard:
    """Return `file` as a shard named from `root`: a table with one of `names`, or else text."""
    name = "" if file == root else _FILE_TYPE.sub("", str(file.relative_to(root)), count=1)
    if names is None:
        return Shard(name, (file,))
    return Shard(name, (file,), partial(table_reader.read_records, file, file_format, names))


def find_text_shards(
    path: Path, file_format: FileFormat, has_other_tables: bool = False
) -> tuple[list[Shard], list[str]]:
    """Return a shard for each text file or table at `path`, and the names of the other files."""
    candidates, all_files = list_data_files(path)
    suffixes = {file: get_uncompressed_suffix(file) for file in candidates}
    files = [file for file in candidates if suffixes[file] in _TEXT_SUFFIXES or file == path]
    # Among text files, one without a suffix is more often a script or a Makefile than more text.
    bare = [file for file in candidates if not suffixes[file] and file != path]
    files += [file for file in bare if not files or file.suffix or infer_split_name(file.name)]
    skipped = [file.name for file in sorted({*all_files} - {*files})]
    others = f", only {format_names(skipped)}" if skipped else ""
    require(bool(files), f"{path} has no .txt, .md, .csv, .tsv, .jsonl or .parquet file{others}")

    check_size(str(path), max(file.stat().st_size for file in files))  # before any is opened

    # The table options are for the files with a table's suffix if there are any, and else for all.
    names, probe = table_reader.get_text_column_names(file_format), file_format
    if has_other_tables or TABLE_SUFFIXES & set(suffixes.values()):
        probe = FileFormat(file_format.encoding)
    shards = [
        build_shard(
            path, file, file_format, names if table_reader.is_table(file, probe, names) else None
        )
        for file in sorted(files)
    ]
    return shards, skipped


def read_documents(shard: Shard, file_format: FileFormat) -> Documents:
    """Yield the lines of each document of `shard`: a text file, or each row of a table."""
    if shard.read_records is None:
        return [file_format.read_prose(shard.files[0])]
    names = table_reader.get_text_column_names(file_format)
    rows = table_reader.select_columns(shard.read_records(), file_format, names)
    return (table_reader.split_lines(text) for (text,), _ in rows)


def find_hub_shards(
    name: str, subset: str | None, path: str, split_paths: dict[str, list[str]]
) -> tuple[list[Shard], list[str]]:
    """Return the split `path` of the hub data set `name`, or all that `split_paths` leaves."""
    splits = _load_hub_splits(name, subset)

    def read_records(split: str) -> Records:
        tables = splits[split].with_format("arrow").iter(10_000)
        return table_reader.iter_arrow_records(f"{name}, {split}", tables)

    shards = {s: Shard(s, (), partial(read_records, s), splits[s]._fingerprint) for s in splits}
    if path != name:
        require(path in shards, f"the data set {name} has no split {path}, only {list(shards)}")
        return [shards[path]._replace(name="")], []
    # Beside `train`, a split such as `challenge_train_sample` is a subset or another task.
    roles = {infer_split_name(split) for split in splits if _HUB_SPLIT.fullmatch(split)}
    others = [s for s in splits if infer_split_name(s) in roles and not _HUB_SPLIT.fullmatch(s)]
    excluded = {*others, *chain(*split_paths.values())}
    return [shard for split, shard in shards.items() if split not in excluded], others


def _load_hub_splits(name: str, subset: str | None) -> dict[str, Any]:
    import datasets
    from fsspec import url_to_fs

    try:
        builder = datasets.load_dataset_builder(name, subset)
        for split, urls in (builder.config.data_files or {}).items():  # before any download
            check_size(f"{name}, {split}", sum(fs.size(file) for fs, file in map(url_to_fs, urls)))
        builder.download_and_prepare()
        return {str(split): dataset for split, dataset in builder.as_dataset().items()}
    except (OSError, ValueError, RuntimeError, datasets.exceptions.DatasetsError) as error:
        raise UserError(f"cannot load the data set {name}: {format_error(error)}") from error
