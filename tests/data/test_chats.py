"""Chats in cells, system messages from columns, and chats that end with their answer."""

import json

import numpy as np
import pandas as pd
import pytest

from promptmill.data import PromptOptions
from promptmill.errors import UsageError
from tests.support import SIM, read_rows, write_rows

ASK = {"role": "user", "content": "How many legs has a spider?"}
ANSWER = {"role": "assistant", "content": "It has eight"}


def lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def system(text):
    return {"role": "system", "content": text}


def notices(rows, option):
    return [note for note in rows.notes if option in note]


@pytest.mark.parametrize("spell", [json.dumps, repr])
@pytest.mark.parametrize("options", [{}, {"chat": True}, {"column": "prompt"}])
def test_a_conversation_in_a_text_cell_is_noticed_and_can_be_read_as_a_chat(open_input, spell, options):
    chat = [system("Be exact."), ASK]
    table = pd.DataFrame({"id": [1, 2], "prompt": [spell(chat)] * 2}).to_csv(index=False)
    assert len(notices(open_input("a.csv", table, **options), "--messages-column 'prompt'")) == 1
    rows = open_input("a.csv", table, messages_column="prompt")
    assert [row.prompt for row in rows] == [{"messages": chat}] * 2
    assert not notices(rows, "--messages-column") and not rows.has_raw_text


def test_a_chat_as_numpy_prints_it_fails_its_row_with_the_way_to_save_it(results):
    table = pd.DataFrame({"messages": [[ASK], np.array([system("Be exact."), ASK])]}).to_csv(index=False)
    good, printed = results("a.csv", table)
    assert good == {"messages": [ASK]} and "as NumPy prints it; save a list" in printed


def test_a_cell_of_the_messages_column_that_is_no_chat_fails_alone(results):
    found = results("a.jsonl", lines({"talk": "hello"}, {"talk": "[1]"}, {"talk": [ASK]}), messages_column="talk")
    assert [each[:27] for each in found[:2]] == ["line 1: talk must be a list", "line 2: talk must be a list"]
    assert found[2] == {"messages": [ASK]}


@pytest.mark.parametrize("name", ["system", "System Prompt", "system_message"])
def test_a_system_column_is_noticed_and_an_empty_cell_of_it_gives_no_message(open_input, name):
    content = lines(*({name: value, "prompt": ASK["content"]} for value in ("Be exact.", "", None, 5)))
    assert notices(open_input("a.jsonl", content), f"--system-column {name!r}")
    rows = open_input("a.jsonl", content, system_column=name)
    *good, number = rows
    assert [row.prompt["messages"] for row in good] == [[system("Be exact."), ASK], [ASK], [ASK]]
    assert "is not text" in number.error and not notices(rows, "--system-column")


def test_a_system_column_that_a_template_uses_is_not_noticed(open_input):
    for options in ({"template": "{system} {prompt}"}, {"system_template": "{system}!"}):
        assert not notices(open_input("a.csv", "system,prompt\na,b\n", **options), "--system-column")


def test_the_column_beside_the_system_column_is_the_prompt(results):
    assert results("a.csv", f"rules,ask\nBe exact.,{ASK['content']}\n", system_column="rules") == [
        {"messages": [system("Be exact."), ASK]}
    ]


def test_braces_in_a_system_message_are_noticed_and_a_system_template_fills_them(open_input, results):
    content = lines({"job": "vet", "prompt": ASK["content"]}, {"job": None, "prompt": "a"})
    assert notices(open_input("a.jsonl", content, system="Speak as a {job}"), "--system-template")
    assert not notices(open_input("a.jsonl", content, system='Answer as {"legs": 1} or {x}'), "--system-template")
    filled, missing = results("a.jsonl", content, system_template="Speak as a {job}")
    assert filled == {"messages": [system("Speak as a vet"), ASK]} and "{job}" in missing
    with pytest.raises(UsageError, match=r"did you mean \{job\}"):
        results("a.jsonl", content, system_template="Speak as a {Job}")


def test_a_chat_that_ends_with_its_answer_is_noticed_once(open_input):
    content = lines(*[{"messages": [ASK, ANSWER]}] * 3)
    rows = open_input("a.jsonl", content)
    assert notices(rows, "--drop-last-answer") and len(list(rows)) == 3
    assert len(notices(rows, "--continue-last-answer")) == 1
    for options in ({"drop_last_answer": True}, {"continue_last_answer": True}, {"task": "embed"}):
        assert not notices(open_input("a.jsonl", content, **options), "-last-answer")


def test_the_last_answer_is_dropped_from_the_prompt_and_kept_in_the_input(open_input):
    chats = [[ASK, ANSWER, ASK, ANSWER], [ASK], [ANSWER]]
    long, short, bare = open_input("a.jsonl", lines(*({"messages": chat} for chat in chats)), drop_last_answer=True)
    assert (long.prompt, short.prompt) == ({"messages": [ASK, ANSWER, ASK]}, {"messages": [ASK]})
    assert long.input == {"messages": chats[0]} and "nothing is left" in bare.error


def test_only_an_answer_that_has_begun_is_continued(results):
    ends = [[ANSWER], [], [ANSWER | {"content": ""}], [ANSWER | {"tool_calls": [{"id": "1"}]}]]
    content = lines(*({"messages": [ASK, *end]} for end in ends))
    begun, unanswered, empty, call = results("a.jsonl", content, continue_last_answer=True)
    assert begun == {"messages": [ASK, ANSWER], "continue_final_message": True, "add_generation_prompt": False}
    assert unanswered == empty == {"messages": [ASK]} and "calls a tool" in call


@pytest.mark.parametrize(
    ("row", "option"),
    [
        ({"prompt": json.dumps([ASK])}, "--messages-column"),
        ({"prompt": "a", "system": "b"}, "--system-column"),
        ({"messages": [ASK, ANSWER]}, "--drop-last-answer"),
    ],
)
def test_a_row_far_down_is_noticed_when_it_is_read(open_input, row, option):
    rows = open_input("a.jsonl", lines(*["plain"] * 150, row))
    assert not notices(rows, option) and len(list(rows)) == 151 and notices(rows, option)


@pytest.mark.parametrize(
    "options",
    [
        {"column": "a", "messages_column": "b"},
        {"system": "", "system_column": "b"},
        {"system_column": "a", "system_template": "{b}"},
        {"drop_last_answer": True, "continue_last_answer": True},
        {"system_column": "a", "chat": False},
        {"drop_last_answer": True, "task": "score"},
    ],
)
def test_options_that_contradict_each_other_are_refused_by_name(options):
    with pytest.raises(UsageError, match=f"--{next(iter(options)).replace('_', '-')}"):
        PromptOptions(**options)


def test_batch_lines_refuse_an_option_that_would_not_reach_them(open_input):
    line = {"custom_id": "a", "url": "/v1/chat/completions", "body": {"messages": [ASK, ANSWER]}}
    with pytest.raises(UsageError, match="leave out --drop-last-answer"):
        open_input("a.jsonl", lines(line), drop_last_answer=True)


def test_an_escape_that_the_shell_left_as_typed_is_noticed(shell):
    def said(*words):
        return shell.run("run", "--prompt", "a", "--dry-run", *words).stdout

    both = said("--stop", r"\n\n", "--template", r"{prompt}\nAnswer:").splitlines()
    assert [line.split()[0] for line in both if r"$'\n'" in line] == ["--stop", "--template"]
    assert "backslash" not in said("--stop", "\n", "--system", r"Write 2 \times 3")


@pytest.mark.slow
def test_run_and_submit_take_the_options_and_give_the_notices_alike(shell):
    write_rows(shell.folder / "in.jsonl", [{"system": "Be exact.", "prompt": json.dumps([ASK, ANSWER])}])
    _, broker = shell.start_listening("serve", *SIM)
    options = ["--messages-column", "prompt", "--system-column", "system", "--drop-last-answer"]
    for command in ("run", "submit"):
        said = shell.run(command, "in.jsonl", "--broker", broker, "--stop", r"\n").stderr
        assert "--messages-column" in said and "--system-column" in said and r"$'\n'" in said
    ran = shell.run("run", "in.jsonl", "--broker", broker, *options).stdout
    job = shell.run("submit", "in.jsonl", "--broker", broker, *options).stdout.strip()
    assert shell.run("results", job, "--broker", broker).stdout == ran
    assert [(row["text"], row["prompt_tokens"]) for row in read_rows(ran)] == [(ASK["content"], 8)]


def test_a_resume_refuses_an_option_that_would_change_the_prompts(shell):
    write_rows(shell.folder / "in.jsonl", [{"rules": "Be exact.", "messages": [ASK, ANSWER]}])
    command = ["run", "in.jsonl", "-o", "out.jsonl", *SIM]
    shell.run(*command)
    for options in (
        ["--messages-column=messages", "--system-column=rules", "--drop-last-answer"],
        ["--system-template={rules}", "--continue-last-answer"],
    ):
        refusal = shell.run(*command, *options, status=2).stderr
        assert all(f"{option.partition('=')[0]} was not given" in refusal for option in options)
