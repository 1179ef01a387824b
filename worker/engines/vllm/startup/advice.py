"""One sentence, with what to do, for each of the failures that most often meet a new user."""

import re
import traceback

import huggingface_hub

_REPOSITORY = re.compile(r"https?://[^/\s]+/(?:api/models/)?([\w.-]+/[\w.-]+)/(?:resolve|revision|tree)/")
# These are the words of torch and of CUDA's runtime.
_OLD_DRIVER = ("NVIDIA driver on your system is too old", "CUDA driver version is insufficient")
_SMALL_CACHE = re.compile(r"max seq len \((\d+)\), \(([\d.]+) GiB KV cache is needed.*?\(([\d.]+) GiB\)")
_NO_CACHE = "No available memory for the cache blocks"
_LOG_IN = "set HF_TOKEN or run `hf auth login`"
_MORE_MEMORY = "give the cache more memory with --gpu-memory-utilization, --kv-cache-memory-bytes or --tp"


def for_failed_start(error: BaseException, cause: str, model: str, *, token_is_given: bool) -> str | None:
    """None for a failure that has no advice. `cause` is the error in brief, or the one that the core has logged."""
    # The Hub's errors arrive wrapped in those of other libraries.
    whole = "".join([cause, "\n", *traceback.format_exception(error)])
    has_token = token_is_given or bool(huggingface_hub.get_token())
    return _about_the_driver(whole) or _about_the_context(cause) or _about_the_hub(whole, model, has_token=has_token)


def is_narrow_lack_of_cache(cause: str, *, size_is_given: bool) -> bool:
    """Whether our speed-ups may be why the cache is too small."""
    if found := _SMALL_CACHE.search(cause):
        # With them a hybrid model's context takes up to a fifth more, and the graphs take from a measured cache.
        graphs_gib = 0 if size_is_given else 1
        return 0.8 * float(found[2]) <= float(found[3]) + graphs_gib
    return _NO_CACHE in cause


def _about_the_driver(text: str) -> str | None:
    if not any(sign in text for sign in _OLD_DRIVER):
        return None
    return (
        "the NVIDIA driver is too old for this vLLM, whose CUDA 13 needs driver 580 or newer: "
        "update the driver, or install a build of vLLM for the CUDA version that `nvidia-smi` shows"
    )


def _about_the_hub(text: str, model: str, *, has_token: bool) -> str | None:
    refusal = re.search(r"(GatedRepo|RepositoryNotFound)Error: (\d+)", text)
    if refusal is None:
        return None
    # It may be the tokenizer or a draft model that was refused.
    name = found[1] if (found := _REPOSITORY.search(text, refusal.end())) else model
    page = f"{huggingface_hub.constants.ENDPOINT}/{name}"
    if has_token and refusal[2] == "401":
        return f"the Hugging Face Hub does not accept your token for {name}: make a new one, and {_LOG_IN}"
    if refusal[1] == "GatedRepo" and has_token:
        return f"{name} is gated, and your token has no access to it: ask for access at {page} with the token's account"
    if refusal[1] == "GatedRepo":
        return f"{name} is gated, and there is no Hugging Face token: ask for access at {page}, then {_LOG_IN}"
    if has_token:
        return f"{name} is neither a folder nor a model that your token can see on the Hugging Face Hub: check the name"
    return f"{name} is neither a folder nor a public model on the Hugging Face Hub: if it is private, {_LOG_IN}"


def _about_the_context(cause: str) -> str | None:
    if found := re.search(r"max_model_len \((\d+)\) is greater than the derived max_model_len \(\w+=(\d+)", cause):
        asked, most = map(int, found.groups())
        return f"--max-model-len {asked} is longer than the model's context: give at most {most}"
    if found := _SMALL_CACHE.search(cause):
        fitting = re.search(r"estimated maximum model length is (\d+)", cause)
        shorter = f"give --max-model-len {fitting[1]} or less" if fitting else "lower --max-model-len"
        return (
            f"a context of {int(found[1]):,} tokens needs {found[2]} GiB of KV cache, and there is {found[3]} GiB: "
            f"{shorter}, or {_MORE_MEMORY}"
        )
    if _NO_CACHE in cause:
        return f"the model leaves no memory for the KV cache: take a quantized model, or {_MORE_MEMORY}"
    return None
