"""One worker, or one follower's ranks, as the child of a supervisor."""

import asyncio
import os
import signal

from pydantic import TypeAdapter

from promptmill.processes.child import as_child
from promptmill.processes.death_signal import tie_descendants_to_their_parents

from .engines import EngineSpec, make_engine
from .process import Worker, WorkerSpec


def main() -> None:
    with as_child() as (spec, send_to_parent):

        async def work() -> None:
            await Worker(TypeAdapter(WorkerSpec).validate_python(spec), send_to_parent).run()

        # Or else a signal to one of the engine's forked processes would wake this one's handler.
        os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))
        tie_descendants_to_their_parents()
        if "follow" in spec:
            # A cluster manager may signal every process, and the ranks must last while the leader drains.
            signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
            make_engine(TypeAdapter(EngineSpec).validate_python(spec["follow"])).load()
            return
        # Not asyncio.run, which would wait for the tasks of an engine that may be hung.
        asyncio.new_event_loop().run_until_complete(work())


if __name__ == "__main__":
    main()
