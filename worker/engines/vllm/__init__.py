"""The vLLM engine. Only these modules import vllm or torch, and only inside a worker's process."""

from promptmill.errors import PoolError

from .. import Engine, EngineSpec


def make_vllm_engine(spec: EngineSpec) -> Engine:
    try:
        from .engine import VllmEngine
    except (ImportError, OSError, RuntimeError) as error:
        raise PoolError(f"vLLM cannot be imported: {error}") from error
    return VllmEngine(spec)
