"""What has moved between the versions of vLLM that we support."""

from argparse import Namespace
from typing import Any


def load_chat_template(template: str | None) -> str | None:
    if template is None:
        return None
    try:
        from vllm.renderers.chat_utils import load_chat_template as load
    except ImportError:  # 0.26
        from vllm.entrypoints.chat_utils import load_chat_template as load
    loaded: str | None = load(template)
    return loaded


def server_builders() -> tuple[Any, Any]:
    """`build_app` and `init_app_state`."""
    try:
        from vllm.entrypoints.launchers.api_server.app_state import init_app_state
        from vllm.entrypoints.launchers.app import build_app
    except ImportError:  # 0.26
        from vllm.entrypoints.openai.api_server import build_app, init_app_state
    return build_app, init_app_state


def tool_parser_options(server: Namespace) -> dict[str, Any]:
    """The server's options that `ParserManager.get_parser` takes. 0.26 has none."""
    return {"tool_strict_level": server.tool_strict_level} if hasattr(server, "tool_strict_level") else {}


def grammar_covers_reasoning(request: Any) -> bool:
    """Whether a parser gave this chat request a grammar that holds from the first token, as Mistral's does."""
    # The second is its name in 0.26.
    return any(getattr(request, name, False) for name in ("_grammar_from_parser", "_grammar_from_tool_parser"))
