"""The cells of `--choices-column`, as people save them."""

import pandas
import pytest

from promptmill.errors import UsageError


def table(*cells):
    return pandas.DataFrame({"review": "Fine.", "options": cells}).to_csv(index=False)


@pytest.mark.parametrize(
    ("cell", "choices"),
    [("[1, 2]", ["1", "2"]), ("['a', 'b']", ["a", "b"]), ("[A], [B]", ["[A]", "[B]"]), ("{}, {a}", ["{}", "{a}"])],
)
def test_the_column_beside_the_choices_is_the_prompt(open_input, cell, choices):
    [row] = open_input("a.csv", table(cell), choices_column="options")
    assert row.prompt == {"prompt": "Fine.", "choices": choices}


@pytest.mark.parametrize("cell", ['["a", "b"', "[yes, no]", "{'text': array(['a', 'b'], dtype=object)}"])
def test_a_list_that_cannot_be_read_fails_its_row_and_is_not_cut_at_its_commas(open_input, cell):
    good, bad = open_input("a.csv", table("a,b", cell), choices_column="options")
    assert good.error is None
    assert "starts like a list, but is none" in bad.error


@pytest.mark.parametrize("cell", ["[1 2 3]", "[ 1.5 -2. ]", "['a' 'b']", "['a'\n \"b's\"]"])
def test_an_array_as_numpy_prints_it_fails_its_row_and_is_not_read_as_one_choice(open_input, cell):
    good, bad = open_input("a.csv", table("a,b", cell), choices_column="options")
    assert good.error is None and "as NumPy prints it" in bad.error


def test_a_column_of_objects_is_refused_with_the_path_that_works(open_input):
    content = table({"text": ["tin", "oak"], "label": ["A", "B"]})
    with pytest.raises(UsageError, match=r"as in options\.text"):
        open_input("a.csv", content, column="review", choices_column="options")
    [row] = open_input("a.csv", content, column="review", choices_column="options.text")
    assert row.prompt["choices"] == ["tin", "oak"]
