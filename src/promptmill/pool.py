"""A client with a broker and workers of its own."""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from .client.sync_client import Client
from .errors import JobError, PoolError
from .launch.launcher import Launch
from .protocol import keys
from .worker.supervision.settings import DEFAULT_SIZE, Settings


class Pool(Client):
    """Runs `model` on every GPU of this machine, and returns once the workers are ready.

    Without `tensor_parallel_size`, a model that one GPU cannot hold is divided among as few as can.
    With a `state` folder, its stored jobs outlive it. `engine_options` are those of `vllm.LLM`.
    With `launcher="ray"`, the workers run on a Ray cluster, and other processes need `key_file` to join.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        state: str | os.PathLike[str] | None = None,
        *,
        gpus: str | Sequence[int | str] | None = None,
        tensor_parallel_size: int = DEFAULT_SIZE,
        workers: int | Literal["auto"] = "auto",
        engine: Literal["vllm", "sim"] = "vllm",
        launcher: Literal["local", "ray"] = "local",
        seed: int | None = None,
        listen: str | None = "auto",
        **engine_options: Any,
    ) -> None:
        settings = Settings.of(
            model,
            engine_options,
            gpus=gpus,
            tensor_parallel_size=tensor_parallel_size,
            workers=workers,
            engine=engine,
            launcher=launcher,
        )
        settings.refuse_follower()
        settings.check_can_start()
        self._launch = launch = Launch(Path(state) if state else None)
        self._pid = os.getpid()
        try:
            bind, key = launch.open_to_ray(None, None) if launcher == "ray" else (None, None)
            self.key_file = key.with_name("admin.key") if key else None
            address = launch.start_broker(bind, key=key)
            if state:
                _rouse(address, settings.served_model, self.key_file)
            supervisor = launch.start_workers(settings, address, keys.own(key, "worker"))
            launch.wait_until(lambda: supervisor.mains_are_ready)
            super().__init__(address, settings.served_model, self.key_file, listen=listen, seed=seed)
            self._core.trust_remote_code = bool(engine_options.get("trust_remote_code"))
            launch.on_error = self._core.fail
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


def _rouse(address: str, model: str, key: Path | None) -> None:
    """The pool that last used this folder may have been closed while it was paused or asleep."""
    with Client(address, model, key) as client, contextlib.suppress(PoolError, JobError):
        if client.is_sleeping():
            client.wake_up()
        if client.is_paused():
            client.resume_generation()
