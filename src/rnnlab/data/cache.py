"""The directory of everything that can be rebuilt: token ids, image features and downloads."""

import errno
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import platformdirs

from rnnlab.errors import UserError


def get_cache_directory() -> Path:
    """Return `RNNLAB_CACHE` or the user cache directory if writable, else `.rnnlab_cache`."""
    directory = Path(os.environ.get("RNNLAB_CACHE") or platformdirs.user_cache_dir("rnnlab"))
    # Many clusters and containers have a read-only home directory.
    with suppress(OSError):
        directory.expanduser().mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=directory.expanduser()):
            return directory.expanduser()
    return Path(".rnnlab_cache").absolute()


@contextmanager
def create_temporary_directory() -> Iterator[Path]:
    """Yield a new directory in the cache, and name the cache in the error for a full disk."""
    parent = get_cache_directory() / "corpora"
    try:
        parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=parent) as directory:
            yield Path(directory)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        hint = "RNNLAB_CACHE names another directory"
        raise UserError(f"cannot write to {parent}: {error.strerror}; {hint}") from error
