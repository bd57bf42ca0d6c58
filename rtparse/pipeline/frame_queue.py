"""Bounded queues between the threads of a pipeline, which an error on any thread cancels."""

import collections
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

_MAX_QUEUED_ITEMS = 1024


class CancelledError(Exception):
    """The pipeline was stopped from outside the thread that raises this."""


class _Entry[T](NamedTuple):
    item: T
    is_frame: bool


class FrameQueue[T]:
    """Holds up to `capacity` frames, in order with any packets between them.

    With `drop_oldest`, a new frame replaces those that are still queued, and never blocks.
    """

    def __init__(self, capacity: int, *, drop_oldest: bool = False):
        self.capacity, self._drop_oldest = capacity, drop_oldest
        self._entries: collections.deque[_Entry[T]] = collections.deque()
        self._frame_count = 0
        self._condition = threading.Condition()
        self._is_closed = False
        self._error: BaseException | None = None
        self.dropped_frame_count = 0

    def raise_if_failed(self) -> None:
        if self._error:
            raise self._error

    def put(self, item: T, *, is_frame: bool, may_drop: bool = True) -> None:
        """Without `may_drop`, a frame waits for capacity even with `drop_oldest`."""
        with self._condition:
            if is_frame and may_drop and self._drop_oldest and self._frame_count:
                self._entries = collections.deque(e for e in self._entries if not e.is_frame)
                self.dropped_frame_count += self._frame_count
                self._frame_count = 0
            self._condition.wait_for(lambda: self._error or self._has_capacity(is_frame))
            self.raise_if_failed()
            self._entries.append(_Entry(item, is_frame))
            self._frame_count += is_frame
            self._condition.notify_all()

    def _has_capacity(self, is_frame: bool) -> bool:
        if is_frame:
            return self._frame_count < self.capacity
        return len(self._entries) < _MAX_QUEUED_ITEMS

    def peek_frame(self) -> T | None:
        """The next frame that iteration will yield, if it is queued already."""
        if self._drop_oldest:
            return None
        with self._condition:
            return next((entry.item for entry in self._entries if entry.is_frame), None)

    def close(self) -> None:
        """End iteration after the queued items."""
        with self._condition:
            self._is_closed = True
            self._condition.notify_all()

    def fail(self, error: BaseException) -> None:
        """Discard the queued items, and raise the first such error at both ends."""
        with self._condition:
            self._error = self._error or error
            self._entries.clear()
            self._condition.notify_all()

    def __iter__(self) -> Iterator[T]:
        while True:
            with self._condition:
                self._condition.wait_for(lambda: self._entries or self._is_closed or self._error)
                self.raise_if_failed()
                if not self._entries:
                    return
                item, is_frame = self._entries.popleft()
                self._frame_count -= is_frame
                self._condition.notify_all()
            yield item


def create_stage(name: str, run: Callable[[], None], *queues: FrameQueue[Any]) -> threading.Thread:
    """A thread that calls `run`, unless one of `queues` has failed. An exception fails them all.

    Ctrl-C can interrupt its `start`. So keep the thread first, and to stop it, fail a queue and
    then join it if it is alive.
    """

    def run_and_report() -> None:
        try:
            for queue in queues:
                queue.raise_if_failed()
            run()
        except BaseException as error:
            for queue in queues:
                queue.fail(error)

    # A daemon, because a blocking read from a pipe or a socket cannot be interrupted.
    return threading.Thread(target=run_and_report, name=f"rtparse-{name}", daemon=True)
