"""Batch a command's input without waiting for lines that a pipe has not delivered yet."""

import os
import stat
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from queue import Queue
from threading import Thread
from typing import Any, TypeVar

Item = TypeVar("Item")

_READ_AHEAD_SECONDS = 0.002  # lets the reader thread parse lines that arrived with the first


def iter_chunks(items: Iterable[Item], max_size: int) -> Iterator[list[Item]]:
    """Yield `items` in lists of `max_size`; only the last may be shorter."""
    remaining = iter(items)
    while chunk := list(islice(remaining, max_size)):
        yield chunk


def iter_available_chunks(
    items: Iterable[Item], max_size: int, path: Path | None
) -> Iterator[list[Item]]:
    """Yield `items`, which are read lazily from `path` (stdin if None), in lists up to `max_size`.

    A regular file gives full lists. A pipe or a terminal gives the items that have arrived, and
    standard output is flushed before each wait, since the writer may be waiting for that output.
    """
    if is_regular_file(path):
        yield from iter_chunks(items, max_size)
        return
    queue = start_reader_thread(items, max_size)
    while True:
        sys.stdout.flush()
        chunk = [queue.get()]
        time.sleep(_READ_AHEAD_SECONDS)
        chunk += [queue.get() for _ in range(min(queue.qsize(), max_size - 1))]
        error = chunk.pop() if isinstance(chunk[-1], Exception) else None
        if chunk:
            yield chunk
        if isinstance(error, StopIteration):
            return
        if error:
            raise error


def is_regular_file(path: Path | None) -> bool:
    """Return whether `path` (stdin if None) can be read without waiting for a writer."""
    if path is None or path == Path("-"):
        return stat.S_ISREG(os.fstat(sys.stdin.fileno()).st_mode)
    return path.is_file()


def start_reader_thread(items: Iterable[Any], max_size: int = 0) -> Queue[Any]:
    """Return a queue that a daemon thread fills with `items`, then the exception that ends them."""
    queue: Queue[Any] = Queue(max_size)
    Thread(target=_fill_queue, args=(queue, items), daemon=True).start()
    return queue


def _fill_queue(queue: Queue[Any], items: Iterable[Any]) -> None:
    try:
        remaining = iter(items)
        while True:
            queue.put(next(remaining))
    except Exception as error:  # normally StopIteration
        queue.put(error)


def map_in_threads(
    function: Callable[..., Any], items: Iterable[Any], thread_count: int
) -> Iterator[Any]:
    """Yield `function` of each of `items`, in order. Only a few items are read ahead."""
    if thread_count == 1:
        yield from map(function, items)
        return
    with ThreadPoolExecutor(thread_count) as pool:
        pending: deque[Future[Any]] = deque()
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > thread_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
