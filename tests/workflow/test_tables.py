"""A table gives the same numbers however it was saved, or a message that names the cause."""

import numpy as np
import pytest

from flowqmc.storage.draws import read_columns
from flowqmc.storage.table import as_csv

PLAIN = "a,b\n1.5,-2\n0.25,1e3\n3,4.125\n"
EXPECTED = {"a": [1.5, 0.25, 3], "b": [-2, 1000, 4.125]}
STAN = (
    "# model = m\n#     save_warmup = 1\nlp__,a,b\n-1,9,9\n# Adaptation terminated\n"
    "# Diagonal elements of inverse mass matrix:\n# 0.9, 1.1\n"
    "{}# \n#  Elapsed Time: 0.01 seconds (Warm-up)\n"
)
FORMS = {
    "plain": PLAIN,
    "Excel's UTF-8": "\ufeff" + PLAIN.replace("\n", "\r\n"),
    "semicolons and decimal commas": PLAIN.replace(",", ";").replace(".", ","),
    "quoted decimal commas": 'a,b\n"1,5",-2\n"0,25",1e3\n3,"4,125"\n',
    "tabs": PLAIN.replace(",", "\t"),
    "aligned with spaces": "   a     b\n 1.5    -2\n0.25   1e3\n   3 4.125\n",
    "spaces after commas": PLAIN.replace(",", ", "),
    "a separator hint": "sep=;\n" + PLAIN.replace(",", ";"),
    "a title": "Draws of 2 May,\nRows:,3\n,\n" + PLAIN,
    "a row of units": PLAIN.replace("b\n", "b\n(km),-\n"),
    "empty rows": PLAIN.replace("\n", "\n\n,\n"),
    "empty columns": PLAIN.replace("\n", ",,\n"),
    "a typographic minus": PLAIN.replace("-", "\N{MINUS SIGN}"),
    "an index and text": ',a,b,note\n0,1.5,-2,"x, y"\n1,0.25,1e3,\n2,3,4.125,z\n',
    "R's row names": '"a" "b"\n"1" 1.5 -2\n"2" 0.25 1e3\n"3" 3 4.125\n',
    "numpy.savetxt": "# " + PLAIN.replace(",", " "),
    "CmdStan": STAN.format("-1,1.5,-2\n-1,0.25,1e3\n-1,3,4.125\n"),
    "two chains joined": STAN.format("-1,1.5,-2\n") + STAN.format("-1,0.25,1e3\n-1,3,4.125\n"),
}


def read(tmp_path, contents, name="table.csv"):
    path = tmp_path / name
    path.write_bytes(contents.encode() if isinstance(contents, str) else contents)
    columns = read_columns(path)
    return {name: columns[name].tolist() for name in ("a", "b") if name in columns} or columns


@pytest.mark.parametrize("form", FORMS)
def test_the_same_numbers(tmp_path, form):
    assert read(tmp_path, FORMS[form]) == EXPECTED


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ("", "no rows of numbers"),
        ("a,b\n", "no rows of numbers"),
        (PLAIN.encode("utf-16"), "not UTF-8 text; save it as CSV UTF-8"),
        (PLAIN + "5\n", "line 5: expected 2 cells, got 1"),
        (PLAIN + "5,6,7\n", "line 5: expected 2 cells, got 3"),
        (PLAIN + "#DIV/0!,2\n", "line 5, column 'a': '#DIV/0!' is not a plain number"),
        (PLAIN.replace("-2", "oops"), "line 2, column 'b': 'oops'"),
        (PLAIN + "Total,12\n", "line 5: this row is a summary"),
        (PLAIN.replace("b", "a"), "more than one column named 'a'"),
        ("a;b\n1,234;2\n5;6\n", "line 2: the comma in '1,234' could mark decimals or thousands"),
        ("a;b\n1,5;2\n1.234;6\n", "line 3, column 'a': '1.234' .* decimal comma"),
        ("a\n1,5\n2,5\n", "line 1: expected a name for each of the 2 columns"),
    ],
)
def test_faults_are_named(tmp_path, contents, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, contents)


def test_no_row_is_lost_to_a_header_or_taken_from_one(tmp_path):
    assert read(tmp_path, "1.5,2\n3,4\n")["1"].tolist() == [1.5, 3]
    assert read(tmp_path, "0,1\n1.5,2\n3,4\n")["0"].tolist() == [1.5, 3]


def test_npy_files_hold_numbers_and_never_pickles(tmp_path):
    np.save(tmp_path / "chains.npy", np.arange(12.0).reshape(2, 3, 2))
    assert read_columns(tmp_path / "chains.npy")["x[1]"].tolist() == [1, 3, 5, 7, 9, 11]
    np.save(tmp_path / "objects.npy", np.array([{}]))
    with pytest.raises(ValueError, match=r"not a whole \.npy file of numbers"):
        read_columns(tmp_path / "objects.npy")


def test_written_names_are_never_formulas_and_numbers_are_exact():
    text = as_csv(["=1+1", "b[0, 1]"], np.array([[-0.1, 1 / 3]]))
    assert text == f'\'=1+1,"b[0, 1]"\n-0.1,{1 / 3!r}\n'
