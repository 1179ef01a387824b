"""A thread on which an engine may start processes. The kernel kills them when the thread that started them ends."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


def on_a_lasting_thread(work: Callable[[], T]) -> Future[T]:
    """Do `work` on a new thread, which then sleeps until this process ends."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)
        threading.Event().wait()

    threading.Thread(target=run, name="load", daemon=True).start()
    return future
