"""A model that says what a test tells it to, for programs that need a schema, reasoning or a call of a tool."""

from tests.worker.engines.api.mock_server import PROBE, MockServer, said


def scripted_server(say):
    """`say` gets a chat's request, and returns a message for each sample. One may have a `finish_reason` too."""

    def reply(request):
        if said(request) == PROBE:
            return None
        choices = []
        for index, message in enumerate(say(request)):
            message = {"role": "assistant", **message}
            choices.append({"index": index, "finish_reason": message.pop("finish_reason", "stop"), "message": message})
        head = {"id": "chatcmpl-1", "object": "chat.completion", "created": 1, "model": server.version}
        return 200, head | {"choices": choices}, {}

    server = MockServer()
    server.trouble = reply
    return server
