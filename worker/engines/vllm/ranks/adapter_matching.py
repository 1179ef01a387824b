"""Lets the ranks say whether an adapter fits the model. vLLM loads one that does not, and ignores its weights."""

from functools import cache
from typing import Any

from vllm.lora.request import LoRARequest
from vllm.utils.import_utils import resolve_obj_by_qualname

from .. import versions


class AdapterMatching:
    """vLLM mixes this into each rank's class, whichever that is."""

    def match_adapter(self: Any, name: str, number: int, path: str) -> tuple[int, list[str]]:
        """How many of this rank's layers the adapter has weights for, and which of its embeddings are ignored."""
        self.add_lora(LoRARequest(name, number, path))  # a request may have pushed it out since it was loaded
        manager = self.model_runner.lora_manager._adapter_manager  # noqa: SLF001
        adapter = manager.get_adapter(number)
        matches = [manager._get_lora_layer_weights(adapter, layer) for layer in manager.modules]  # noqa: SLF001
        ignored = versions.embeddings_without_lora(manager) & {layer.rpartition(".")[2] for layer in adapter.loras}
        return sum(match is not None for match in matches) + versions.whole_layers(adapter), sorted(ignored)


async def objection(llm: Any, adapter: Any) -> str | None:
    """Why an adapter that is loaded would not do what it was trained to, or None if it would."""
    ranks = await llm.collective_rpc("match_adapter", args=(adapter.lora_name, adapter.lora_int_id, adapter.lora_path))
    if ignored := sorted({layer for _, layers in ranks for layer in layers}):
        return (
            f"has weights for {' and '.join(ignored)}, which this version of vLLM ignores unless the pool is started "
            "with --enable-lora-embedding-modules (in Python, enable_lora_embedding_modules=True)"
        )
    if not any(count for count, _ in ranks):
        return (
            "has weights for none of the model's layers that take an adapter. "
            "Was it trained for another model, or does --lora-target-modules leave its layers out?"
        )
    return None


def add_to_ranks(config: Any) -> None:
    """vLLM takes one extension class, by its name. So a user's own is spelt inside the name of ours."""
    if config.lora_config:
        users = config.parallel_config.worker_extension_cls
        name = f"With:{users.replace('.', ':')}" if users else AdapterMatching.__name__
        config.parallel_config.worker_extension_cls = f"{__name__}.{name}"


@cache
def __getattr__(name: str) -> type:
    """The class that has both our extension and the user's."""
    if not name.startswith("With:"):
        raise AttributeError(name)
    users = resolve_obj_by_qualname(name.removeprefix("With:").replace(":", "."))
    return type(users.__name__, (users, AdapterMatching), {})
