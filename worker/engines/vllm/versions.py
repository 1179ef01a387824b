"""What has moved between the versions of vLLM that we support."""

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
