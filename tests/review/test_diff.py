"""`diff`, as a command and from Python."""

import json

import promptmill
from tests.support import write_rows


def outputs(shell, *sides):
    """Each row of a side is a prompt and its answer."""
    for name, side in zip(("a.jsonl", "b.jsonl"), sides, strict=True):
        counts = {"finish_reason": "stop", "prompt_tokens": 1, "output_tokens": 1, "error": None}
        rows = [{"index": n, "input": {"prompt": asked}, "text": text} | counts for n, (asked, text) in enumerate(side)]
        write_rows(shell.folder / name, rows)
    return "a.jsonl", "b.jsonl"


def found(shell, *words):
    return json.loads(shell.call("diff", *words, "--json").stdout)


def changed(diff):
    return {name: column["changed"] for name, column in diff["columns"].items() if column["changed"]}


def test_labels_get_a_table_of_old_against_new_and_examples(shell):
    old, new = ["yes"] * 4 + ["no"] * 2, ["yes", "no", "no", "yes", "no", "maybe"]
    files = outputs(shell, *(zip("abcdef", labels, strict=True) for labels in (old, new)))
    diff = found(shell, *files)
    assert (diff["rows"], diff["changed"], changed(diff)) == (6, 3, {"text": 3})
    assert {"old": "yes", "new": "no", "rows": 2} in diff["columns"]["text"]["labels"]
    assert [example["new"]["index"] for example in diff["examples"]] == [1, 2, 5]
    lines = [" ".join(line.split()) for line in shell.call("diff", *files, "--examples", 1).stdout.splitlines()]
    start = lines.index("text: old \\ new maybe no yes")
    assert lines[start + 1 : start + 3] == ["no 1 1 0", "yes 0 2 2"]
    assert sum("|" in line for line in lines) == 1


def test_rows_are_joined_where_they_have_moved_and_where_their_input_was_edited(shell):
    old = [("a", "1"), ("b", "2"), ("b", "3"), ("c", "4"), ("typo", "5"), ("gone", "6")]
    new = [("c", "4"), ("a", "1"), ("b", "3"), ("b", "2"), ("mended", "7")]
    diff = found(shell, *outputs(shell, old, new))
    assert (diff["rows"], changed(diff)) == (5, {"input.prompt": 1, "text": 1})
    assert (diff["only_in_old"]["rows"], diff["only_in_new"]["rows"]) == (1, 0)


def test_long_texts_are_shown_where_they_part_and_stay_text(shell):
    start = "the same words " * 200
    files = outputs(shell, [("a", f"{start}cats")], [("a", f"{start}\x1b[2Jdogs")])
    text = shell.call("diff", *files).stdout
    assert "cats" in text and "\\x1b[2Jdogs" in text and "old \\ new" not in text and len(text) < 1000


def test_formats_and_layouts_differ_in_nothing(shell, pool):
    write_rows(shell.folder / "in.jsonl", [{"prompt": f"=row {n}", "n": n, "tags": [n]} for n in range(4)] + [{"n": 9}])
    names = {"a.jsonl": [], "b.csv": [], "c.parquet": [], "d.csv": ["--flat"]}
    for name, words in names.items():
        shell.call("run", "in.jsonl", "-o", name, "--broker", pool.address, *words, status=3)
        diff = found(shell, "a.jsonl", name)
        assert (diff["rows"], changed(diff), diff["only_in_new"]["columns"]) == (5, {}, [])


def test_a_function_is_compared_with_its_output_from_before_an_edit(pool, tmp_path):
    def judge_with(limit):
        async def judge(llm, row):
            for part in "xy":
                yield {"large": row["n"] > limit, "part": part}

        return judge

    output, before = tmp_path / "out.jsonl", tmp_path / "before.jsonl"
    pool.map(judge_with(1), [{"n": n} for n in range(5)], output=output)
    output.rename(before)
    pool.map(judge_with(3), [{"n": n} for n in range(-1, 5)], output=output)
    diff = promptmill.diff(before, output)
    assert (diff.rows, diff.changed, changed(diff.to_dict())) == (10, 4, {"large": 4})
    assert "has 2 other rows" in repr(diff)


def test_outputs_with_no_rows_in_common_are_refused_unless_a_column_joins_them(shell):
    files = outputs(shell, [("a", "1"), ("b", "2")], [("c", "2"), ("d", "3")])
    assert "have no rows in common" in shell.call("diff", *files, status=2).stderr
    assert found(shell, *files, "--id", "index")["rows"] == 2
    assert found(shell, *files, "--id", "text")["rows"] == 1
    assert "none has the same input.prompt" in shell.call("diff", *files, "--id", "prompt", status=2).stderr
    assert "--id names 'nope'" in shell.call("diff", *files, "--id", "nope", status=2).stderr
    write_rows(shell.folder / "b.jsonl", [{"index": 7, "text": "1", "error": None}])
    assert "have no rows in common" in shell.call("diff", *files, status=2).stderr
    write_rows(shell.folder / "b.jsonl", [])
    assert "b.jsonl has no finished rows" in shell.call("diff", *files, status=2).stderr


def test_the_examples_are_the_rows_in_which_most_has_changed(shell):
    for name, shift in (("a.jsonl", 0), ("b.jsonl", 1)):
        write_rows(shell.folder / name, [{"index": n, "score": n + shift, "high": n + shift > 50} for n in range(100)])
    [example] = found(shell, "a.jsonl", "b.jsonl", "--examples", 1)["examples"]
    assert example["new"]["index"] == 50


def test_a_mended_cell_of_the_input_gets_no_table_of_old_against_new(shell):
    files = outputs(shell, zip("aaabbb", "xxxyyy", strict=True), zip("aaabba", "xxxyyx", strict=True))
    text = shell.call("diff", *files).stdout
    assert "text: old \\ new" in text and "input.prompt: old" not in text and "input.prompt:\n  b " in text
