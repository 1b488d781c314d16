"""SIGTERM and Ctrl-C."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


class SignalInterrupt(KeyboardInterrupt):
    def __init__(self, signal_number: int) -> None:
        super().__init__(f"stopped by {signal.Signals(signal_number).name}")
        self.signal_number = signal_number


def stop_on_sigterm() -> None:
    def raise_interrupt(signal_number: int, _: object) -> None:
        raise SignalInterrupt(signal_number)

    signal.signal(signal.SIGTERM, raise_interrupt)


@contextmanager
def defer_signals() -> Iterator[list[int]]:
    """Yield a list that collects the signals, so that the caller can stop at a safe point."""
    received: list[int] = []
    is_main_thread = threading.current_thread() is threading.main_thread()
    signal_numbers = (signal.SIGINT, signal.SIGTERM) if is_main_thread else ()
    previous = {
        signal_number: signal.signal(
            signal_number, lambda signal_number, _: received.append(signal_number)
        )
        for signal_number in signal_numbers
    }
    try:
        yield received
    finally:
        for signal_number, handler in previous.items():
            signal.signal(signal_number, handler)
    if received:
        raise SignalInterrupt(received[0])
