"""Seeds from files, as people really save them."""

import zipfile

import numpy as np
import pandas as pd
import pytest

import jfuzz
from jfuzz._cli.seeds import read_seeds

VALUES = [[1.5, -2.0, 1234.5], [0.25, 3.0, 7.0]]
CLEAN = "a,b,c\n1.5,-2,1234.5\n0.25,3,7\n"
WITH_HEADER = {
    "clean": CLEAN,
    "byte-order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "UTF-16 with tabs": CLEAN.replace(",", "\t").encode("utf-16"),
    "Windows-1252 title": f"Größen\n{CLEAN}".encode("cp1252"),
    "title rows": f"Seeds,,\nExported in,2024\n\n{CLEAN}",
    "empty rows and trailing commas": "\n\na,b,c,\n,,,\n1.5,-2,1234.5,\n\n0.25,3,7,\n,,,\n",
    "semicolons and decimal commas": "a;b;c\n1,5;-2;1.234,5\n0,25;3;7\n",
    "Excel's hint": "sep=;\na;b;c\n1,5;-2;1 234,5\n0,25;3;7\n",
    "quotes and thousands": '"a", "b", "c"\n"1.5", "\u22122", "1,234.5"\n2.5e-1, +3, 7.\n',
    "quoted decimal commas": 'a,b,c\n"1,5",-2,"1234,5"\n"0,25",3,7\n',
    "pandas's index": pd.DataFrame(VALUES, columns=list("abc")).to_csv(),
    "saved twice": ",Unnamed: 0,a,b,c\n0,0,1.5,-2,1234.5\n1,1,0.25,3,7\n",
    "two levels of index": ",,a,b,c\n0,5,1.5,-2,1234.5\n0,6,0.25,3,7\n",
    "R's write.table": '"a" "b" "c"\n"1" 1.5 -2 1234.5\n"2" 0.25 3 7\n',
    "spaces and decimal commas": "a   b  c\n1,5  -2  1234,5\n0,25  3  7\n",
    "UTF-16 with no mark": CLEAN.encode("utf-16-be"),
    "savetxt's header": "# a b c\n1.5 -2 1234.5\n# a comment\n0.25   3 7\n",
    "Ctrl-Z at the end": CLEAN + "\x1a",
    "two files joined": "a,b,c\n1.5,-2,1234.5\na,b,c\n0.25,3,7\n",
}


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        file = tmp_path / "seeds.csv"
        file.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_seeds(str(file), **options)

    return read


@pytest.mark.parametrize("form", WITH_HEADER)
def test_each_form_reads_like_the_clean_one(read, form):
    table = read(WITH_HEADER[form])
    assert (table.columns, table.values.tolist()) == (["a", "b", "c"], VALUES)


@pytest.mark.parametrize("title", ["", "\ufeff", "My seeds\n"])
def test_without_a_header_the_first_row_is_a_seed(read, title):
    assert read(title + "1.5,-2,1234.5\n0.25,3,7").tolist() == VALUES


@pytest.mark.parametrize(
    "content, message, options, values",
    [
        ("1,5\n2,25\n", "line 1: 1,5 is one number or two", {"decimal": ","}, [[1.5], [2.25]]),
        ("x\n1,5\n2,5\n", "line 2: 1,5 is one number or", {"decimal": ","}, [[1.5], [2.5]]),
        ("1,5\n2,25\n", "one number or two", {"decimal": "."}, [[1, 5], [2, 25]]),
        ("1.234;5\n", "may mean 1.234 or 1234", {"decimal": ","}, [[1234, 5]]),
        ('"1,234",5,6\n', "may mean 1234 or 1.234", {"decimal": "."}, [[1234, 5, 6]]),
        ("0,1,2\n4,5,6\n", "line 1: .*pandas's header", {"header": True}, [[4, 5, 6]]),
        ("0,1,2\n4,5,6\n", "pandas's header", {"header": False}, [[0, 1, 2], [4, 5, 6]]),
        ("0\n1.5\n2.5\n", "line 1: 0 may be a seed", {"header": True}, [[1.5], [2.5]]),
        ("2020;2021\n1500;3000\n", "may be a seed", {"header": True}, [[1500, 3000]]),
        ("7;3\n1.5;1\n2.5;2\n", "may be a seed", {"header": True}, [[1.5, 1], [2.5, 2]]),
        ("0.1;0.9\n20;40\n30;50\n", "may be a seed", {"header": True}, [[20, 40], [30, 50]]),
        ("False;True\n2;4\n3;5\n", "may be a seed", {"header": True}, [[2, 4], [3, 5]]),
        ("0,1.5,7\n1,2.5,8\n", "as row labels do", {"drop": ["1"]}, [[1.5, 7], [2.5, 8]]),
        ("x\n5,5e-1\n", "one number or two", {"decimal": ","}, [[0.55]]),
        ("x\n1,234.5\n", "one number or several", {"delimiter": "none"}, [[1234.5]]),
        ("1 234\n5 678\n", "or several", {"delimiter": "space"}, [[1, 234], [5, 678]]),
        ("1:2\n", "name its --delimiter", {"delimiter": ":"}, [[1, 2]]),
        ("1;2\n".encode("cp037"), "--encoding", {"encoding": "cp037"}, [[1, 2]]),
        ("id,2020,2021\n4,5,6\n", "line 1: .*pass --header", {"header": True}, [[4, 5, 6]]),
        ("Seeds, new\n4,5,6\n", "2 names stand above 3", {"header": False}, [[4, 5, 6]]),
        ("a,kind\n4,rose\n", "line 2: column 'kind' holds 'rose'", {"drop": ["kind"]}, [[4]]),
        ("rose,4,TRUE\n", "column 1 holds 'rose'", {"drop": ["1"]}, [[4, 1]]),
    ],
)
def test_doubt_gets_a_message_and_a_flag_settles_it(read, content, message, options, values):
    with pytest.raises(jfuzz.InputError, match=message):
        read(content)
    seeds = read(content, **options)
    assert getattr(seeds, "values", seeds).tolist() == values


@pytest.mark.parametrize(
    "content, message",
    [
        ("", "holds no numbers"),
        ("a,b\n", "holds no numbers"),
        ("1,x,3\n4,5,6\n", "line 1: column 2 holds 'x'"),
        ("NA,NA,NA\n4,5,6\n", "line 1: column 1 has no value"),
        ("size\nabout 3\n4\n", "line 2: column 'size' holds 'about 3'"),
        ("a,b\nm,kg\n1,2\n", "line 2: column 'a' holds 'm'"),
        ("a,b,c\n1,2,3\n4,,6\n", "line 3: column 'b' has no value"),
        ("a,b\n1,2\n3,4\n5,6,7\n", "line 4: it has 3 cells"),
        ("a,b\n1,5,2,5\n", "2 names stand above 4 columns"),
        ("a;b\n1,5;2\n3.5;4\n", "line 2: '1,5' has a decimal comma, but '3.5' on line 3"),
        (",a\nx,1\ny,2\nTotal,3\n", "line 4: 'Total' marks a summary"),
        ("a,b\n1.5,1\n2,1\n0.1,2\n3.6,4\n", "line 5: it is the sum of the rows above"),
        (",a,a\n,2020,2021\n0,1,2\n", "line 2: .*second line of names"),
        (b"PK\x03\x04", "is a spreadsheet"),
        (b"\x93NUMPY\x01\x00", "not text"),
    ],
)
def test_a_bad_table_is_named_with_its_line(read, content, message):
    with pytest.raises(jfuzz.InputError, match=message):
        read(content)


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16", "utf-16-le", "utf-16-be"])
def test_names_survive_each_encoding(read, encoding):
    assert read("°C,µm\n1,2\n".encode(encoding)).columns == ["°C", "µm"]


def test_ordinary_tables_of_integers_raise_no_doubt(read):
    assert read("1,2,3\n4,5,6\n7,8,9\n").tolist() == [[1, 2, 3], [4, 5, 6], [7, 8, 9]]
    assert read(",2020,2021\n0,1,2\n1,3,4\n").values.tolist() == [[1, 2], [3, 4]]


@pytest.mark.parametrize("descr, shape", [("<f4", (10**13,)), ("|V0", (10**13,)), ("<f4", (3, 1))])
def test_an_array_that_claims_more_than_it_holds_is_refused(descr, shape, tmp_path):
    with open(tmp_path / "x.npy", "wb") as file:
        header = {"descr": descr, "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
        file.write(bytes(8))
    with zipfile.ZipFile(tmp_path / "x.npz", "w") as archive:
        archive.write(tmp_path / "x.npy", "x.npy")
    for name in "x.npy", "x.npz":
        with pytest.raises(jfuzz.InputError, match="header claims"):
            read_seeds(str(tmp_path / name))


def test_dtype_converts_only_without_loss(read):
    assert read("3,1,2\n", dtype="int32").dtype == np.int32
    with pytest.raises(jfuzz.InputError, match="1.5, which doesn't fit --dtype int32"):
        read(CLEAN, dtype="int32")


def test_numpy_files(tmp_path):
    x, y = np.array(VALUES, np.float16), np.array([1, 0], np.uint8)
    np.save(tmp_path / "x.npy", x)
    np.savez(tmp_path / "both.npz", x=x, y=y)
    np.save(tmp_path / "objects.npy", np.array([{}]))
    np.testing.assert_array_equal(read_seeds(str(tmp_path / "x.npy")), x, strict=True)
    np.testing.assert_equal(read_seeds(str(tmp_path / "both.npz")), {"x": x, "y": y})
    np.testing.assert_equal(read_seeds(str(tmp_path / "both.npz"), drop=["y"]), x)
    for name, message in ("objects.npy", "never unpickles"), ("no.npy", "Can't read"):
        with pytest.raises(jfuzz.InputError, match=message):
            read_seeds(str(tmp_path / name))
