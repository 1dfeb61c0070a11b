import pytest

from planner.reports.names import folded, listed, ranges
from planner.reports.tables import Table, printable, to_csv, to_text


@pytest.mark.parametrize(
    ("names", "label"),
    [
        (["head"], "head"),
        ([f"layers.{n}.fc1" for n in range(12)], "layers.{0-11}.fc1"),
        (["a.0.b.0", "a.0.b.2", "a.1.b.0", "a.1.b.2"], "a.{0-1}.b.{0,2}"),
        (["a.0.b.0", "a.1.b.1"], "a.0.b.0 and 1 more"),
        (["fc01", "fc02"], "fc01 and 1 more"),
        (["left", "right"], "left and 1 more"),
    ],
)
def test_a_folded_name_claims_no_op_that_is_not_there(names, label):
    assert folded(names) == label


def test_ranges():
    assert ranges([8, 0, 1, 2]) == "0-2,8"
    assert ranges(range(0, 64, 8)) == "0,8,...,56"
    assert ranges([0, 2, 5, 9, 14, 15]) == "0,2,5,9 and 2 more"


def test_a_list_of_names_is_exact():
    names = [f"l.{n}.{end}" for n in (0, 2, 5, 9, 14) for end in ("up", "down")]
    assert listed([*names, "head"]) == "l.{0,2,5,9,14}.{up,down}, head"


def test_control_characters_are_spelled_out():
    assert printable("a\x1b[2J\n\x9b\u202e\ud800 层") == "a\\x1b[2J\\n\\x9b\\u202e\\ud800 层"


def test_wide_characters_keep_columns_aligned():
    assert to_text([Table(["name", ">n"], [["层", "1"], ["abc", "22"]])]) == "name   n\n层     1\nabc   22"


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1", "@SUM(A1)", " =1"])
def test_a_formula_is_text_in_csv_and_a_negative_number_is_a_number(text):
    assert to_csv([{"name": text, "value": -1.5}]) == f"name,value\n'{text},-1.5\n"
