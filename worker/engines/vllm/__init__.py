"""The vLLM engine. Only these modules import vllm or torch, and only inside a worker's process."""

import gc

from promptmill.errors import PoolError

from .. import CANNOT_START, Engine, EngineSpec


def make_vllm_engine(spec: EngineSpec) -> Engine:
    # Before the fork, so that vLLM's core has it too. One step of a large batch passes Python's default of 700.
    gc.set_threshold(50_000)
    # The imports make 700,000 objects that last. Looking for garbage among them would add a second to the start.
    gc.disable()
    try:
        from .engine import VllmEngine
    except (ImportError, OSError, RuntimeError) as error:
        raise PoolError(f"vLLM cannot be imported: {error}", CANNOT_START) from error
    finally:
        gc.freeze()
        gc.enable()
    return VllmEngine(spec)
