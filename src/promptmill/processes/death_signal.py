"""Has the kernel kill an engine's processes when their parent dies, for the case that no guardian is left to."""

import ctypes
import os
import signal
import sys

_PR_SET_PDEATHSIG = 1
_prctl = ctypes.CDLL(None).prctl


def tie_descendants_to_their_parents() -> None:
    """For all that `multiprocessing` starts from now on, except its resource tracker, which frees shared memory.

    To the kernel, the parent is the thread that started the process, so that thread must never end.
    """
    os.register_at_fork(after_in_child=_die_with_parent)
    # A process that is spawned, and not forked, first runs the module that its parent's `__main__` names.
    sys.modules["__main__"].__spec__ = __spec__


def _die_with_parent() -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    # If the parent has died already, this process was handed to one outside the worker's group.
    if not os.getppid() or os.getpgid(os.getppid()) != os.getpgrp():
        os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__mp_main__":
    _die_with_parent()
    os.register_at_fork(after_in_child=_die_with_parent)
