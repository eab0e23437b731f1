import contextlib
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rudatune.kernels.tasks import ConvProblem
from rudatune.offline.jobs import gemm_job
from rudatune.offline.problem_file import MAX_FILE_BYTES, read_problems
from rudatune.offline.problems.entries import GemmProblem
from rudatune.offline.problems.networks import resnet50

CONVS = """\
name,batch,in_channels,out_channels,in_spatial,kernel,stride,padding,dilation,groups,out_spatial
stem,2,3,1024,"[9, 8]","[3, 3]","[2, 1]","[1, [0, 2]]","[1, 1]",1,"[5, 8]"
café,1,4,4,[16],[3],[1],[0],[2],4,[12]
"""
CONV_OBJECTS = [
    {"name": "stem", "batch": 2, "in_channels": 3, "out_channels": 1024, "in_spatial": [9, 8]}
    | {"kernel": [3, 3], "stride": [2, 1], "padding": [1, [0, 2]], "out_spatial": [5, 8]},
    {"name": "café", "in_channels": 4, "out_channels": 4, "in_spatial": [16], "kernel": [3]}
    | {"dilation": [2], "groups": 4},
]
GEMMS = "name,m,n,k,trans_a,trans_b\nwide,1760,16,8,false,true\ncafé,3,2,1,true,false\n"
TUNABLEOP = """\
Validator,PT_VERSION,2.9.1
Validator,GCN_ARCH_NAME,gfx942:sramecc+:xnack-
GemmTunableOp_Half_TN,tn_300_64_80,Gemm_Hipblaslt_TN_1,0.182
GemmAndBiasTunableOp_float_NT,nt_4_40_30_ld_8_40_4,Default,0.01
GemmStridedBatchedTunableOp_BFloat16_NN,nn_12_1_8_B_40_ld_5000_300_1,Default,0.1
"""


def read(text):
    data = text.encode() if isinstance(text, str) else text
    return [(entry.name, entry.problem) for entry in read_problems(data)]


def test_resnet50_has_23_distinct_layers_that_follow_on_from_each_other():
    layers = resnet50(8)
    assert len(layers) == len(set(layers.values())) == 23
    assert layers["conv1"].output_shape == (8, 112, 112, 64)
    assert layers["res3a_branch2b"].stride == (2, 2) and layers["res3a_branch2a"].stride == (1, 1)
    assert layers["res5a_branch1"].output_shape == layers["res5b_branch2a"].input_shape
    assert layers["res5b_branch2a"].input_shape == (8, 7, 7, 2048)


def test_csv_and_json_give_the_problems_that_they_spell():
    stem = ConvProblem(
        batch=2,
        in_channels=3,
        out_channels=1024,
        in_spatial=(9, 8),
        kernel=(3, 3),
        stride=(2, 1),
        padding=((1, 1), (0, 2)),
        dilation=(1, 1),
    )
    assert read(CONVS)[0] == ("stem", stem)
    assert read(CONVS) == read(json.dumps(CONV_OBJECTS))
    assert read(GEMMS)[0] == ("wide", GemmProblem(m=1760, n=16, k=8, trans_b=True))


AS_SAVED = {
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "Windows code page": lambda text: text.encode("cp1252"),
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "blank lines": lambda text: "\n" + text.replace("\n", "\n\n"),
    "no last newline": str.rstrip,
    "remarks": lambda text: f"# ours\n```text\n// as of May\n{text}\n```\n",
}
AS_TABLES = {
    "semicolons": lambda text: text.replace(", ", " ").replace(",", ";"),
    "tabs": lambda text: text.replace(", ", " ").replace(",", "\t"),
    "a title": lambda text: "[Draft] Our shapes, May\nsep=,\n,,,\n" + text,
    "empty rows": lambda text: text.replace("\n", "\n,,,,,\n"),
    "empty columns": lambda text: text.replace("\n", ",,\n"),
    "comments": lambda text: text + "# that is all\n",
    "spaces": lambda text: text.replace(",", ", "),
    "no quotes": lambda text: text.replace('"', ""),
}


@pytest.mark.parametrize("clean", [CONVS, GEMMS, TUNABLEOP], ids=["convs", "gemms", "tunableop"])
@pytest.mark.parametrize("variant", AS_SAVED | AS_TABLES)
def test_a_table_reads_the_same_however_it_was_saved(clean, variant):
    assert read((AS_SAVED | AS_TABLES)[variant](clean)) == read(clean)


@pytest.mark.parametrize("variant", AS_SAVED)
def test_json_reads_the_same_however_it_was_saved(variant):
    text = json.dumps(CONV_OBJECTS, indent=1, ensure_ascii=False)
    assert read(AS_SAVED[variant](text)) == read(CONVS)


def test_json_may_be_wrapped_or_be_one_object_a_line():
    assert read(json.dumps({"title": "ours", "problems": CONV_OBJECTS})) == read(CONVS)
    assert read("\n".join(map(json.dumps, CONV_OBJECTS))) == read(CONVS)


@pytest.mark.parametrize(
    "row", ['1760,16,8,N,T,"a, b"', '"1,760",16.0,8,FALSE,True,', "1.76E+03,16,8,0,1,"]
)
def test_headings_numbers_and_flags_may_be_spelled_as_spreadsheets_do(row):
    assert read(f"M,N,K,Trans A,transB,Notes\n{row}") == [("problem 1", read(GEMMS)[0][1])]


@pytest.mark.parametrize("axes", ["9x8,3,2 1,1 0:2", "(9, 8),3X3,2;1,(1, (0, 2))"])
def test_axes_may_be_spelled_as_people_do(axes):
    header = "name,batch,in channels,out channels,in spatial,kernel,stride,padding"
    assert read(f"{header}\nstem,2,3,1024,{axes}") == read(CONVS)[:1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Title\n\nm,n,k\n1,2,3\n\n1,two,3", "line 6: n must be a whole number, not 'two'"),
        ("m,n,k\n1,2.5,3", "line 2: n must be a whole number"),
        ("m,n,k\n1,0,3", "line 2: n must be from 1"),
        ("m;n;k\n1.760;2;3", "line 2: m is '1.760', which can be read two ways"),
        ("m,n,k\n1,,3", "line 2: there is no n"),
        ("m,n,k,trans_a\n1,2,3", "line 2: it ends before the column trans_a"),
        ("m,n,k\n1,760,2,3", "line 2: it has 4 cells"),
        ("m,n,k,K\n1,2,3,4", "line 2: k is given twice"),
        ("m,n,k,trans_a\n1,2,3,maybe", "line 2: trans_a must be true or false"),
        ("m,n,k,op\n1,2,3,dgrad", "line 2: op is dgrad"),
        ('name,m,n,k\n"two\nlines",1,2,3\nx,1,2,', "line 4: there is no k"),
        (CONVS.replace("stem,2", "stem,"), "line 2: batch must be a whole number"),
        ('m,n,k,name\n1,2,3,"qkv\n4,5,6,up', "line 2: a cell runs on into the next rows"),
        ('name,m,n,k\n"qkv,1,2,3\n"up,4,5,6', "line 2: a cell runs on into the next rows"),
        (CONVS.replace("[16]", "44\xa0100"), "which can be read two ways"),
        ("m,n\n1,2", "there is no header"),
        (CONVS.replace("[5, 8]", "[5, 9]"), "line 2: out_spatial is [5, 9]"),
        (CONVS.replace("[2],4", "[2],3"), "line 3: 4 and 4 channels do not both split"),
        (CONVS.replace("[16],[3]", "[4],[3]"), "line 3: the kernel is larger"),
        (CONVS.replace("[2, 1]", "[2]"), "line 2: stride needs one entry for each of 2 axes"),
        ('[\n{"m": 1, "n": 2, "k": 3},\n\n{"m": true,\n"n": 2, "k": 3}]', "line 4: m must be"),
        ('[\n{"m": 1, "n": 2, "k": 3}\n{"m": 1}]', "line 3: not JSON"),
        ('[{"m": 1, "n": 2, "k": 3}, 7]', "item 2, after line 1, is no object"),
        ("m,n,k\n1,2,3" + ",x" * 300, "line 2: it has more than 256 cells"),
        ("{}" * 300_000, "may list 100,000 problems"),
        ("[" * 100_000, "nested too deeply"),
        ('{"m": ' + "9" * 5000 + "}", "too long"),
        (TUNABLEOP + "GemmTunableOp_Half_TN,tn_300_64", "line 6: 'tn_300_64' is no signature"),
        (TUNABLEOP + "GemmTunableOp_Half_TN,nn_3_6_4", "line 6: the signature"),
        (TUNABLEOP + "oops", "line 6: 'oops' is no operator"),
        (" \n", "it is empty"),
        (b"PK\x03\x04\0\0", "it is not text"),
    ],
    ids=lambda value: value[-20:],
)
def test_a_bad_row_is_named_by_its_line(text, message):
    with pytest.raises(ValueError) as raised:
        read(text)
    assert message in str(raised.value)


def test_a_row_of_totals_and_a_misspelled_column_are_left_out_with_a_warning(caplog):
    assert read(GEMMS + "Total,1763,18,9,,") == read(GEMMS)
    assert read("m,n,k,trnas_a,notes\n1,2,3,true,") == [("problem 1", GemmProblem(m=1, n=2, k=3))]
    assert caplog.messages == [
        "left out line 4, which sums up the others",
        "ignoring 'trnas_a' (did you mean trans_a?)",
    ]


@pytest.mark.parametrize(
    ("text", "ignored"),
    [
        ("B,M,N,K,notes\n12,1,2,3,x\n4,1,2,3,y", "'B' (did you mean batch?), 'notes'"),
        (",m,n,k,groups\n0,1,2,3,4", "a column with no heading, 'groups'"),
        ('{"dtype": "half", "list": [{"m": 1, "n": 2, "k": 3, "ldc": 9}]}', "'dtype', 'ldc'"),
    ],
)
def test_no_value_is_ignored_in_silence(text, ignored, caplog):
    read(text)
    assert caplog.messages == [f"ignoring {ignored}"]


@pytest.mark.parametrize("delimiter", ", ")
def test_a_name_may_begin_as_a_comment_does(delimiter):
    rows = "name,m,n,k,notes\n//models/bert:qkv,1,2,3\n#2,4,5,6\n// old,7,8,9\n//why,not"
    names = [name for name, _ in read(rows.replace(",", delimiter))]
    assert names == ["//models/bert:qkv", "#2"]


def test_a_row_that_begins_with_a_size_may_be_commented_out():
    assert read("m,n,k\n#1,2,3\n//4,5,6\n7,8,9") == read("m,n,k\n7,8,9")


@pytest.mark.parametrize("cell", ["44\u202f100", "[44\u2009100]"])
def test_a_thin_space_groups_digits(cell):
    ((_, problem),) = read(f"in_channels;out_channels;in_spatial;kernel\n1;8;{cell};3")
    assert problem.in_spatial == (44100,)


def test_a_huge_file_is_refused():
    with pytest.raises(ValueError, match="larger than 32 MB"):
        read(b" " * (MAX_FILE_BYTES + 1))


def test_tunableop_rows_become_the_row_major_calls_that_pytorch_made():
    entries = read_problems(TUNABLEOP.encode())
    linear, padded, batched = (gemm_job(e.name, e.problem, e.dtype) for e in entries)
    # x[64, 80] @ weight[300, 80].T
    assert linear.dtype == "float16"
    assert (linear.a[:2], linear.b[:2]) == (((64, 80), (160, 2)), ((80, 300), (2, 160)))
    assert (padded.a[:2], padded.b[:2]) == (((40, 30), (4, 160)), ((30, 4), (32, 4)))
    assert (batched.dtype, batched.a.shape, batched.b.shape) == (
        "bfloat16",
        (40, 1, 8),
        (40, 8, 12),
    )


def test_an_untuned_tunableop_file_has_only_two_columns():
    untuned = "\n".join(",".join(line.split(",")[:2]) for line in TUNABLEOP.splitlines()[2:])
    assert read(untuned) == read(TUNABLEOP) == read(TUNABLEOP.upper())


def test_tunableop_rows_of_other_dtypes_are_left_out_with_a_warning(caplog):
    scaled = "ScaledGemmTunableOp_Float8_e4m3fn_Float8_e4m3fn_Half_TN,tn_8_8_8_ld_8_8_8_rw_0"
    assert read(TUNABLEOP + scaled) == read(TUNABLEOP)
    assert "line 6: ScaledGemm" in caplog.text


PIECES = [
    *'[]{}(),;:"\n\r\t _x-.',
    "1e99",
    "-1",
    "0",
    "null",
    "NaN",
    "\u0663",
    "\u00b2",
    "[]",
    "{}",
]
EDITS = st.lists(
    st.tuples(
        st.floats(0, 1),
        st.integers(0, 8),
        st.sampled_from(PIECES).map(str.encode) | st.binary(max_size=4),
    ),
    max_size=4,
)


@settings(max_examples=1000)
@given(st.sampled_from([CONVS, GEMMS, TUNABLEOP, json.dumps(CONV_OBJECTS)]), EDITS)
def test_a_mangled_file_gives_problems_or_a_value_error(text, edits):
    data = text.encode()
    for where, length, piece in edits:
        start = int(where * len(data))
        data = data[:start] + piece + data[start + length :]
    entries = []
    with contextlib.suppress(ValueError):
        entries = read_problems(data)
    for problem in (entry.problem for entry in entries):
        is_gemm = isinstance(problem, GemmProblem)
        assert min((problem.m, problem.n, problem.k) if is_gemm else problem.output_shape) >= 1


def test_tunableop_rows_of_no_fixed_size_are_left_out_with_a_warning(caplog):
    assert read(TUNABLEOP + "GemmTunableOp_float_NN,nn_8_*_8_ld_8_8_8,Default,1") == read(TUNABLEOP)
    assert "line 6: GemmTunableOp_float_NN,nn_8_*_8" in caplog.text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-32", "cp1252", "shift_jis"])
def test_names_in_any_encoding_leave_the_problems_readable(encoding):
    data = "name,m,n,k\nÃ© 畳み込み、°,1,2,3".encode(encoding, errors="ignore")
    ((name, problem),) = read(data)
    assert problem == GemmProblem(m=1, n=2, k=3)
    assert name == "Ã© 畳み込み、°" or not encoding.startswith("utf")
