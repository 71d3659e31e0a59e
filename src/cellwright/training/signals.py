"""The signals that ask training to stop."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_HANG_UP = getattr(signal, "SIGHUP", None) or signal.Signals["SIGBREAK"]  # Windows has only the latter


@contextmanager
def deferred_interrupt() -> Iterator[threading.Event]:
    """Turn Ctrl-C, SIGTERM or a hang-up into an event, so that the step can finish and be saved.

    A second Ctrl-C or SIGTERM acts at once. A second hang-up does not, as a closing terminal can send two.
    """
    stop, received = threading.Event(), set[int]()

    def handle(number: int, _: object) -> None:
        if number != _HANG_UP:
            if received:
                raise KeyboardInterrupt
            received.add(number)
        stop.set()

    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(_HANG_UP) != signal.SIG_IGN:  # `nohup` asks to go on
        numbers.append(_HANG_UP)
    on_main_thread = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, handle) for number in numbers if on_main_thread}
    try:
        yield stop
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
