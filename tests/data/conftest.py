import pytest

from promptmill.data import Input, PromptOptions, ReadOptions


@pytest.fixture
def open_input(tmp_path):
    """Save text or bytes under a name, and open it with any of the reading and prompt options."""

    def open_input(name, content, **options):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        read = {key: options.pop(key) for key in list(options) if key in ReadOptions.model_fields}
        return Input([str(path)], ReadOptions(**read), PromptOptions(**options))

    return open_input


@pytest.fixture
def results(open_input):
    """Each row's text, its prompt if that is not text, or its error."""

    def results(name, content, **options):
        rows = open_input(name, content, **options)
        return [row.error or row.prompt.get("prompt", row.prompt) for row in rows]

    return results
