"""What the user hears about answers that did not fail."""

from promptmill.client.jobs import notes


def test_rows_that_have_only_thinking_are_pointed_out_once(caplog):
    notes._log_once.cache_clear()
    thought = {"text": "Hm.", "token_ids": [1], "reasoning": "Hm.", "content": None, "finish_reason": "length"}
    notes.log_note({"outputs": [thought | {"content": "Osl"}, thought | {"finish_reason": "tool_calls"}]})
    assert not caplog.messages
    for _ in range(2):
        notes.log_note({"outputs": [thought]})
    [said] = caplog.messages
    assert "cut off while the model was thinking" in said
