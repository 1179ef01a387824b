"""docs/api.md, against a server on loopback."""

from tests.manual.pages import runs
from tests.support import read_rows, write_rows
from tests.worker.engines.api.mock_server import KEY, NAME, MockServer


@runs("api.md#models-behind-an-api", "command")
def test_a_file_runs_on_a_hosted_model(shell, command):
    write_rows(shell.folder / "prompts.jsonl", ["a b"])
    with MockServer() as server:
        command = command.replace("https://api.openai.com/v1", server.url).replace("gpt-5-mini", NAME)
        command.run(shell, OPENAI_API_KEY=KEY)
    assert [row["text"] for row in read_rows(shell.folder / "answers.jsonl")] == ["a b"]
    assert len(server.answered) == 1
