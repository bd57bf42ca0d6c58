"""The entry point of the `rtparse` command: signal handling and exit codes."""

import atexit
import gc
import os
import signal
import sys
from collections.abc import Sequence
from types import FrameType

from rtparse.cli.arguments import build_argument_parser
from rtparse.errors import RtparseError

# A shell reports a process that a signal ended as this plus the signal's number.
_SIGNAL_EXIT_CODE_BASE = 128


class _TerminationRequest(KeyboardInterrupt):
    """Raised on SIGTERM and SIGHUP, so that they unwind the stack as Ctrl-C does."""

    def __init__(self, signal_number: int):
        self.signal_number = signal_number


def _handle_termination(signal_number: int, frame: FrameType | None) -> None:
    if signal_number != signal.SIGTERM:
        # A terminal that closes sends SIGHUP twice, and the second would interrupt the cleanup.
        signal.signal(signal_number, signal.SIG_IGN)
    raise _TerminationRequest(signal_number)


def _install_signal_handlers() -> None:
    signal.signal(signal.SIGTERM, _handle_termination)
    # Under `nohup`, SIGHUP is ignored and must stay so.
    if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signal.signal(signal.SIGHUP, _handle_termination)


def main(argv: Sequence[str] | None = None) -> int:
    args = build_argument_parser().parse_args(argv)
    _install_signal_handlers()
    # The pipeline's threads already use every core, so these libraries' pools would only contend.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("OPENCV_FOR_THREADS_NUM", "1")
    # The collections at shutdown would take 50 ms, only to free memory that the exit frees.
    atexit.register(gc.freeze)
    try:
        from rtparse.cli.commands import HANDLERS_BY_COMMAND

        return HANDLERS_BY_COMMAND[args.command](args)
    except RtparseError as error:
        print(f"rtparse: {error}", file=sys.stderr)
        return error.exit_code
    except KeyboardInterrupt as interrupt:
        print("rtparse: stopped; unfinished outputs were not written", file=sys.stderr)
        if isinstance(interrupt, _TerminationRequest):
            return _SIGNAL_EXIT_CODE_BASE + interrupt.signal_number
        return _SIGNAL_EXIT_CODE_BASE + signal.SIGINT
