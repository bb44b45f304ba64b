"""The command's readers: a file gives exactly its numbers, or a message that names the fault."""

import io
from pathlib import Path

import numpy as np
import pytest

TABLE = [[1.5, -2.25], [1234.5, 4.0], [0.125, 6000.0]]
CLEAN = "1.5,-2.25\n1234.5,4\n0.125,6e3\n"
GERMAN = "1,5;-2,25\n1.234,5;4\n0,125;6.000\n"
TABS = CLEAN.replace(",", "\t")
POINTS = [[1.5, 2.5], [9.5, 9.5], [1.5, 3.5], [9.5, 8.5]]
NAMED = 'a,1.5,-2.25\n"b, ""c""\nd",1234.5,4\n#5,0.125,6000\n'


@pytest.fixture
def read(shapefuse):
    """With as many clusters as rows, each row is its label's centre."""

    def read(content, *options, name="data.csv", rows=3, status=0):
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
        done = shapefuse("kmeans", name, "-k", rows, "--format=npy", *options, status=status)
        if status:
            assert [path.name for path in Path().iterdir()] == [name]
            return done.stderr
        return np.load("data.centers.npy")[np.load("data.labels.npy")].tolist()

    return read


def npy(array, version=None):
    stream = io.BytesIO()
    np.lib.format.write_array(stream, array, version)
    return stream.getvalue()


def fvecs(rows):
    return b"".join(np.int32(len(row)).tobytes() + np.float32(row).tobytes() for row in rows)


SAME = {
    "clean": CLEAN,
    "no last newline": CLEAN.strip(),
    "header": "x,y\n" + CLEAN,
    "title": "Survey of 2024\n\nx,y\n" + CLEAN,
    "title with a number": "Year,2024\n,\nx,y\n" + CLEAN,
    "title alone": "Survey,\n" + CLEAN,
    "units": "x,y\ncm,kg\n" + CLEAN,
    "comments": "# made 1,2\n" + CLEAN + "# 7,8\n",
    "footer": "x,y\n" + CLEAN + "\nExported by the lab\n(3 rows)\n",
    "joined files": "x,y\n1.5,-2.25\nx,y\n1234.5,4\n\ufeffx,y\n0.125,6000\n",
    "bom and crlf": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "blank lines": "\n\n" + CLEAN.replace("\n", "\n \n,\n"),
    "trailing commas": CLEAN.replace("\n", ",,\n"),
    "tabs": TABS,
    "bars": CLEAN.replace(",", " | "),
    "spaces": " " + CLEAN.replace(",", "   ").replace("\n", " \n"),
    "utf-16": ("x\ty\n" + TABS).encode("utf-16"),
    "utf-16 big-endian": ("\ufeff" + TABS).encode("utf-16-be"),
    "windows-1252": ("Größe;Höhe\n" + GERMAN).encode("cp1252"),
    "decimal commas": GERMAN,
    "declared delimiter": "sep=:\n" + CLEAN.replace(",", ":"),
    "quoted": '"1,5", "-2,25" \n"1\u202f234,5","4"\n"0,125","6 000"\n',
    "money": '$1.50,(2.25)\n"$1,234.50",400%\n€0.125,+6\'000\n',
    "other minus signs": CLEAN.replace("-2.25", "2.25-"),
    "text column": "name,x,y\n" + NAMED,
    "text column alone": NAMED,
    "text with semicolons": CLEAN.replace("\n", ",a;b;c\n"),
    "pandas index": ",x,y\n0,1.5,-2.25\n1,1234.5,4\n2,0.125,6000\n",
}


@pytest.mark.parametrize("form", SAME)
def test_csv_as_people_save_it(read, form):
    assert read(SAME[form]) == TABLE


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        ("0,1\n" + CLEAN, ["--header"], TABLE),
        ("Title\n2019,2020\n" + CLEAN, ["--header"], TABLE),
        ("0,1\n2.5,3\n4,5\n", ["--no-header"], [[0, 1], [2.5, 3], [4, 5]]),
        ("7,8\n9,x\n" + CLEAN, ["--skip=2"], TABLE),
        ("id,x,y\n7,1.5,-2.25\n8,1234.5,4\n9,0.125,6000\n", ["--columns=x,3"], TABLE),
        ("1,234;1\n2,345;2\n3,456;3\n", ["--decimal=,"], [[1.234, 1], [2.345, 2], [3.456, 3]]),
        ("1,234;1\n2,345;2\n3,456;3\n", ["--decimal=."], [[1234, 1], [2345, 2], [3456, 3]]),
        ("x\n1,5\n2,25\n3,0\n", ["--decimal=,"], [[1.5], [2.25], [3]]),
        ("x\n1,5\n2,25\n3,0\n", ["--delimiter=,"], [[1, 5], [2, 25], [3, 0]]),
        ("Week 12\nx\n1.5\n2\n3\n", [], [[1.5], [2], [3]]),
    ],
)
def test_options_settle_what_a_file_leaves_open(read, content, options, expected):
    assert read(content, *options) == expected


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("x,y\n1.5,2\n\n3,\n5,6\n", "line 4, column 2 (y): '' is a missing"),
        ("NA,NA\n" + CLEAN, "line 1, column 1: 'NA' is a missing"),
        ("x,y\nnan,nan\n" + CLEAN, "line 2, column 1 (x): 'nan' is a missing"),
        ("1.5,oops\n" + CLEAN, "line 1, column 2: 'oops' is not a number"),
        (CLEAN + "#N/A,1\n", "line 4, column 1: '#N/A'"),
        (CLEAN + "1e999,1\n", "line 4, column 1: '1e999' is too large"),
        (CLEAN + "7\n", "line 4: most rows have 2 cells, but this one has 1"),
        ("7,8,9\n" + CLEAN, "line 1: most rows have 2 cells, but this one has 3"),
        ("a,1.5,2\nb c\nd,3,4\ne,5,6\n", "line 2: most rows have 3 cells"),
        ('a,1.5,2\n"b,3,4\n"c",5,6\n"d",7,8\n', "line 2: a quote is not closed"),
        (GERMAN + "2.5;1\n", "line 4, column 1: '2.5' has another decimal mark"),
        ("1,234;1\n2,345;2\n3,456;3\n", "line 1, column 1: '1,234' may have a decimal mark"),
        ("x\n1,5\n2,25\n3,0\n", "line 2 may be two numbers"),
        (NAMED + "Total,1236.125,6001.75\n", "line 5 looks like a total"),
        ("x,y\n", "no row of numbers"),
        ("", "no row of numbers"),
        (b"PK\x03\x04\x14\x00", "Unpack it if it is an archive"),
        (TABS.encode("utf-16-le"), "UTF-16 with a byte order mark"),
        ("1.5,2\n", "1 points, too few for 3 clusters"),
    ],
)
def test_a_faulty_table_names_the_line(read, content, words):
    assert words in read(content, status=1)


def labelled(header, *labels, delimiter=","):
    """POINTS under a header, each after its label."""
    rows = [[label, *point] for label, point in zip(labels, POINTS, strict=True)]
    return header + "\n" + "".join(delimiter.join(map(str, row)) + "\n" for row in rows)


BARE = "".join(f"{x},{y}\n" for x, y in POINTS)
LETTERED = labelled("n,x,y", *"abcd")


@pytest.mark.parametrize(
    "content",
    [
        labelled("id,x,y", 1001, 1002, 2003, 2004),
        labelled("ID,x,y", 7, 3, 3, 90),
        labelled("customerId,x,y", 4.0, 8.0, 15.0, 16.0),
        labelled("Sample No.,x,y", 11, 12, 13, 14),
        labelled("# id x y", 5, 9, 2, 4, delimiter=" "),
        labelled('"x" "y"', '"1"', '"2"', '"7"', '"4"', delimiter=" "),
        labelled("", '"1"', '"2"', '"3"', '"4"', delimiter=" "),
        labelled("x\ty", 1, 2, 3, 4, delimiter="\t"),
        labelled('"","x","y"', '"1"', '"2"', '"3"', '"4"'),
        labelled(",0,1", 0, 1, 2, 3),
        labelled(",,x,y", "0,5", "0,7", "1,5", "1,7"),
        labelled(",Unnamed: 0,x,y", "0,5", "1,3", "2,8", "3,1"),
        "x,y,row_id\n" + "".join(f"{x},{y},{3 * i}\n" for i, (x, y) in enumerate(POINTS)),
    ],
    ids=lambda content: content.split("\n")[0],
)
def test_identifiers_are_left_out(read, content):
    assert read(content, rows=4) == POINTS


@pytest.mark.parametrize(
    ("content", "cause", "option"),
    [
        (labelled("sample,400,450", *"abcd"), "line 1 is unlike", "--header"),
        (labelled("wavelength,400.5,2.5", *"abcd"), "line 1 is unlike", "--header"),
        ("1,2\n" + BARE, "line 1 is unlike", "--header"),
        ("Spectra\n400.5,450.5\n" + BARE, "line 2 is unlike", "--header"),
        (labelled(",400,450", 7, 1, 2, 3), "names the columns", "--header"),
        (labelled("store_id,x,y", 7, 3, 3, 9), "column 1 (store_id) may hold", "--columns=x,y"),
        (labelled("sample,x,y", 2, 3, 7, 9), "column 1 (sample) may hold", "--columns=2-3"),
        (labelled("x y", 3, 7, 2, 9, delimiter=" "), "column 1 may hold row", "--columns=x,y"),
        (labelled("", 1, 2, 3, 4), "column 1 may hold row", "--columns=2-3"),
        (labelled("w,x,y", "5 kg", "7.5kg", "2 kg", "1 kg"), "has a unit", "--columns=x,y"),
        (LETTERED + ",22,24\n", "line 6 looks like a total", "--totals=drop"),
        (LETTERED + ",5.5,6\n", "line 6 looks like a total", "--totals=drop"),
        (LETTERED + "Gesamt,22,24\n", "line 6 looks like a total", "--totals=drop"),
        (labelled("id,x,y", 1, 2, 3, 4) + ",22,24\n", "line 6 looks like", "--totals=drop"),
        (BARE + "22,24\n", "line 5 looks like a total", "--totals=drop"),
        ("x,y\n22,24\n" + BARE, "line 2 looks like a total", "--totals=drop"),
        (
            LETTERED.replace("c,", ",11,12\nc,") + ",11,12\n,22,24\n",
            "line 4 looks",
            "--totals=drop",
        ),
    ],
    ids=lambda text: text.split("\n")[0],
)
def test_an_open_question_names_the_option_that_settles_it(read, content, cause, option):
    message = read(content, status=1)
    assert cause in message and option.split("=")[0] in message
    assert read(content, option, rows=4) == POINTS


@pytest.mark.parametrize("header", ["2010,2015,2020", "0,1,2", "400,450,500", "1,2,3,4"])
def test_a_header_of_numbers_over_integers(read, header):
    rows = np.random.default_rng(0).integers(0, 50, (5, header.count(",") + 1))
    content = "".join(f"{','.join(map(str, row))}\n" for row in [header.split(","), *rows])
    assert "header of numbers" in read(content, status=1)


@pytest.mark.parametrize(
    "rows",
    [
        [[1, 2], [1.5, 1.8], [5, 8], [8, 8], [1, 0.6], [9, 11]],
        [[0, 0], *POINTS],
        [[1, 1], [2, 2], [3, 3], [6, 6]],
        [[0, 0], [10, 10], [20, 20], [30, 30]],
        [[1, 5, 3], [2, 9, 4], [3, 1, 8], [4, 2, 2], [5, 7, 7]],
        [*POINTS, [500, 700]],
        [[5, 3], [4.9, 3], [4.7, 3.2], [6, 3.1], [5.4, 3.6]],
        [[4, 6, 8], *np.random.default_rng(0).integers(0, 9, (9, 3)).tolist()],
        [[1990, 2000], [1985, 2011], [2003, 2004], [1970, 1999]],
        np.arange(20).reshape(5, 4).tolist(),
        np.arange(4).reshape(4, 1).tolist(),
    ],
    ids=str,
)
@pytest.mark.parametrize("names", ["", "t,humid,y,z"])
def test_ordinary_data_raises_no_question(read, rows, names):
    lines = [names.split(",")[: len(rows[0])], *rows]
    assert read("\n".join(",".join(map(str, line)) for line in lines), rows=len(rows)) == rows


def test_a_total_can_be_kept(read):
    assert read(BARE + "22,24\n", "--totals=keep", rows=5) == [*POINTS, [22, 24]]


def test_numbers_round_as_python_reads_them(shapefuse):
    random = np.random.default_rng(0)
    scaled = random.normal(size=(3, 400)) * 10.0 ** random.integers(-3, 14, (3, 400))
    cells = [
        [f"{x:.{random.integers(18)}{random.choice(['f', 'g'])}}" for x in row] for row in scaled
    ]
    content = "".join(",".join(row) + "\n" for row in cells)
    expected = [[float(cell) for cell in row] for row in cells]
    Path("copy.sf").write_text("shapefuse 1\ninput x: f64[m, n]\noutput y = x\n")
    for text in (content, content.replace(",", ";").replace(".", ",")):
        shapefuse("run", "copy.sf", "x=-", input=text)
        assert np.load("y.npy").tolist() == expected


def test_says_which_lines_and_columns_it_passed_over(shapefuse):
    content = (
        "Survey\nof 2024\nid,name,x\n4,a,1.5\n# checked\n9,b,2\nid,name,x\n11,c,7\n\nThe end\n"
    )
    assert shapefuse("kmeans", "-", "-k", 2, input=content).stderr.splitlines() == [
        "-: passed over lines 1 to 2: titles or remarks",
        "-: passed over line 3: the header",
        "-: passed over line 5: comments",
        "-: passed over line 7: the header again",
        "-: passed over line 10: remarks",
        "-: left out column 1 (id), which holds identifiers",
        "-: left out column 2 (name), which holds text",
    ]


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize(
    "dtype", ["<f8", ">f8", "<f4", ">f4", ">f2", "u1", ">i2", ">u4", "<i8", "?"]
)
def test_npy_in_any_order_and_type(read, dtype, order):
    array = np.array([[0, 200], [3, 0], [5, 60]], dtype, order=order)
    assert read(npy(array), name="data.npy") == array.tolist()


@pytest.mark.parametrize("version", [(2, 0), (3, 0)])
def test_npy_versions_are_known_without_a_suffix(read, version):
    assert read(npy(np.array(TABLE), version), name="data") == TABLE


def test_fvecs_and_vectors(read):
    assert read(fvecs(TABLE), name="data.fvecs") == TABLE
    assert read(npy(np.array([1.0, 5, 2])), name="data.npy") == [[1], [5], [2]]


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.npy", npy(np.array(TABLE))[:-9], "holds 4 of its 6 elements"),
        ("a.npy", npy(np.array(TABLE))[:40], "header's length is damaged"),
        ("a.npy", CLEAN, "not a .npy file"),
        ("a.npy", npy(np.zeros(3, complex)), "dtype '<c16'"),
        ("a.npy", npy(np.zeros(3, object)), "dtype '|O'"),
        ("a.npy", npy(np.zeros(3, "f4,f4")), "named fields"),
        ("a.npy", npy(np.zeros((3, 3, 3))), "holds float64[3, 3, 3]"),
        ("a.npy", npy(np.zeros((3, 0))), "holds float64[3, 0]"),
        ("a.npy", npy(np.float16([[1, 2], [3, 4], [np.inf, 6]])), "row 3, column 1 is inf"),
        ("a.npy", npy(np.array([[1, 3, 5], [2, np.nan, 6]]).T), "row 2, column 2 is nan"),
        ("a.npy", npy(np.array([1, 2, 1e150])), "too large to cluster in float64"),
        ("a.fvecs", fvecs([[1, 2], [3, 4, 5], [6]]), "row 2 has 3 values"),
        ("a.fvecs", fvecs(TABLE)[:-2], "middle of row 3"),
        ("a.fvecs", CLEAN, "not .fvecs data"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_faulty_array_names_the_cause(read, name, content, words):
    assert words in read(content, name=name, status=1)
