import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from rtparse.pipeline.frame_queue import CancelledError, FrameQueue, create_stage

TIMEOUT_SECONDS = 30


def put_items(queue, *items):
    for item in items:
        queue.put(item, is_frame=item.startswith("frame"))


def watch_for_blocking(queue):
    """An event that is set when a thread blocks on `queue`."""
    blocked, wait = threading.Event(), queue._condition.wait

    def signal_and_wait(_timeout=None):
        blocked.set()
        assert wait(TIMEOUT_SECONDS)

    queue._condition.wait = signal_and_wait
    return blocked


@pytest.fixture
def pool():
    with ThreadPoolExecutor(1) as pool:
        yield pool


def test_packets_keep_their_order_and_do_not_count_as_frames():
    queue, items = FrameQueue(2), ["packet 0", "frame 0", "packet 1", "frame 1", "packet 2"]
    put_items(queue, *items)
    queue.close()
    assert list(queue) == items


def test_put_blocks_while_the_queue_is_full(pool):
    queue = FrameQueue(1)
    blocked = watch_for_blocking(queue)
    producer = pool.submit(put_items, queue, "frame 0", "frame 1")
    assert blocked.wait(TIMEOUT_SECONDS)
    assert not producer.done()
    assert next(iter(queue)) == "frame 0"
    producer.result(TIMEOUT_SECONDS)
    queue.close()
    assert list(queue) == ["frame 1"]
    assert queue.dropped_frame_count == 0


def test_drop_oldest_keeps_the_latest_frame_and_every_packet():
    queue = FrameQueue(1, drop_oldest=True)
    put_items(queue, "frame 0", "packet 0", "frame 1", "packet 1", "frame 2")
    # A frame that may still be dropped must not be prefetched.
    assert queue.peek_frame() is None
    queue.close()
    assert list(queue) == ["packet 0", "packet 1", "frame 2"]
    assert queue.dropped_frame_count == 2


def test_peek_frame_skips_packets_and_removes_nothing():
    queue = FrameQueue(2)
    put_items(queue, "packet 0")
    assert queue.peek_frame() is None
    put_items(queue, "frame 0", "frame 1")
    assert queue.peek_frame() == "frame 0"
    queue.close()
    assert list(queue) == ["packet 0", "frame 0", "frame 1"]


def test_close_wakes_a_blocked_consumer(pool):
    queue = FrameQueue(1)
    blocked, consumer = watch_for_blocking(queue), pool.submit(list, queue)
    assert blocked.wait(TIMEOUT_SECONDS)
    queue.close()
    assert consumer.result(TIMEOUT_SECONDS) == []


@pytest.mark.parametrize(
    "use_queue",
    [list, lambda queue: put_items(queue, "frame 0", "frame 1")],
    ids=["consumer", "producer"],
)
def test_fail_raises_the_first_error_in_a_blocked_thread(pool, use_queue):
    queue, first_error = FrameQueue(1), OSError("disk full")
    blocked, future = watch_for_blocking(queue), pool.submit(use_queue, queue)
    assert blocked.wait(TIMEOUT_SECONDS)
    queue.fail(first_error)
    queue.fail(CancelledError())
    assert future.exception(TIMEOUT_SECONDS) is first_error


def test_stage_error_fails_each_queue_and_discards_its_items():
    def run_failing_stage():
        raise OSError("disk full")

    queues = FrameQueue(1), FrameQueue(1)
    put_items(queues[0], "frame 0")
    thread = create_stage("test", run_failing_stage, *queues)
    thread.start()
    thread.join(TIMEOUT_SECONDS)
    for queue in queues:
        assert queue.peek_frame() is None
        with pytest.raises(OSError, match="disk full"):
            next(iter(queue))
