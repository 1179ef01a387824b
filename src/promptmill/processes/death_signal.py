"""Has the kernel end a process when its parent dies, such as an engine's when no guardian is left to."""

import ctypes
import os
import signal
import sys

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_prctl = ctypes.CDLL(None).prctl


def tie_descendants_to_their_parents() -> None:
    """For all that `multiprocessing` starts from now on, except its resource tracker, which frees shared memory.

    To the kernel, the parent is the thread that started the process, so that thread must never end.
    """
    os.register_at_fork(after_in_child=_die_with_parent)
    # A process that is spawned, and not forked, first runs the module that its parent's `__main__` names.
    sys.modules["__main__"].__spec__ = __spec__


def signal_when_gone(parent: int, number: int) -> None:
    """This process gets the signal once its parent has died, or at once if that has happened already."""
    _prctl(_PR_SET_PDEATHSIG, number)
    if os.getppid() != parent:
        signal.raise_signal(number)


def adopt_orphans() -> None:
    """A descendant whose parent dies becomes this process's child, also if it has left the process group."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def _die_with_parent() -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    # If the parent has died already, this process was handed to one outside the worker's group.
    if not os.getppid() or os.getpgid(os.getppid()) != os.getpgrp():
        os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__mp_main__":
    _die_with_parent()
    os.register_at_fork(after_in_child=_die_with_parent)
