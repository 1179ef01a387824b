"""A client with a broker and workers of its own."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from .client.sync_client import Client
from .launch import Launch
from .worker.settings import Settings


class Pool(Client):
    """Runs `model` on every GPU of this machine, and returns once the workers are ready.

    With a `state` folder, its stored jobs outlive it. `engine_options` are those of `vllm.LLM`.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        state: str | os.PathLike[str] | None = None,
        *,
        gpus: str | Sequence[int | str] | None = None,
        tensor_parallel_size: int = 1,
        workers: int | Literal["auto"] = "auto",
        engine: Literal["vllm", "sim"] = "vllm",
        seed: int | None = None,
        listen: str | None = "auto",
        **engine_options: Any,
    ) -> None:
        settings = Settings.of(
            model, engine_options, gpus=gpus, tensor_parallel_size=tensor_parallel_size, workers=workers, engine=engine
        )
        self._launch = launch = Launch(Path(state) if state else None)
        self._pid = os.getpid()
        try:
            address = launch.start_broker()
            supervisor = launch.start_workers(settings, address)
            launch.wait_until(lambda: supervisor.mains_are_ready)
            super().__init__(address, settings.served_model, listen=listen, seed=seed)
            launch.on_error = self._fail
        except BaseException:
            launch.stop()
            raise

    def close(self) -> None:
        """Stops the workers and the broker."""
        try:
            super().close()
        finally:
            if os.getpid() == self._pid:
                self._launch.stop()
