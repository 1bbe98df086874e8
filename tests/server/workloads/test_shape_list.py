import json
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gemmtune_kernels.problem.problem import Problem
from gemmtune_server.workloads import Options, WorkloadError, files, read_workloads

CLEAN = "m,n,k,dtype\n16,4096,1024,bf16\n3,640,2048,fp16\n"
PROBLEMS = [Problem(16, 4096, 1024), Problem(3, 640, 2048, "fp16")]
OBJECTS = [
    {"M": 16, "N": 4096, "K": 1024, "dtype": "bfloat16", "remark": [1]},
    {"m": "3", "n": 640.0, "k": 2048, "dtype": "half"},
]
HEADINGS, *ROWS = ["N", "K", "M", "dtype"], [4096, 1024, 16, "bf16"], [640, 2048, 3, "fp16"]
SAVED = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": CLEAN.replace(",", "   "),
    "padded": CLEAN.replace(",", " , ").replace("\n", " ,\n"),
    "crlf and a BOM": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "bare cr": CLEAN.replace("\n", "\r"),
    "utf-16": CLEAN.encode("utf-16"),
    "cp1252 title": ("Größen; für Q3, neu\n\n" + CLEAN).encode("cp1252"),
    "blank rows and comments": CLEAN.replace("\n", "\n,,,\n\n# checked\n"),
    "comments on the sizes": CLEAN.replace("16,", "# Decoding's m, n, k\n16,"),
    "such a comment above tabs": "# Llama's m, n, k\n" + CLEAN.replace(",", "\t"),
    "a header in a comment": "# " + CLEAN,
    "spaces and a unit": "op m n k dtype time (us)\nq 16 4096 1024 bf16 9\no 3 640 2048 half",
    "joined with itself": CLEAN + CLEAN,
    "columns moved": "DType,us,K,N,M (tokens)\ntorch.bfloat16,1,1024,4096,16\nHalf,2,2048,640,3",
    "formatted numbers": 'm,n,k,dtype\n16.0,"4,096",1.024E+03,bf16\n3,640,2 048,fp16',
    "markdown": "|m|n|k|dtype|\n|--|--|--|--|\n|16|4096|1024|bf16|\n|3|640|2048|fp16|",
    "json": json.dumps(OBJECTS, indent=1),
    "json in an object": json.dumps({"version": 2, "shapes": OBJECTS}),
    "json lines": "\n\n".join(map(json.dumps, OBJECTS)),
    "pasted json": f"```json\n// From the wiki.\n{json.dumps(OBJECTS)}\n```",
    "json by name": json.dumps(dict(zip("qv", OBJECTS, strict=True))),
    "json with a default": json.dumps({"dtype": "half", "shapes": [OBJECTS[0], [3, 640, 2048]]}),
    "a shape on each line": "# Two layers.\n16x4096x1024\n\n3x640x2048 fp16",
    "json of text by name": json.dumps(dict(zip("qv", map(str, PROBLEMS), strict=True))),
    "json with a header": json.dumps([HEADINGS, *ROWS]),
    "json lines with a header": "\n".join(json.dumps(row[::-1]) for row in [HEADINGS, *ROWS]),
    "json with columns apart": json.dumps({"data": ROWS, "columns": HEADINGS}),
    "json with a header in one list": json.dumps(
        {"a": [HEADINGS, ROWS[0]], "dtype": "fp16", "b": [[3, 640, 2048]]}
    ),
    "json with fields that do not apply": json.dumps(
        {"activation": "swiglu", "group_size": 64, "scaling": "tensor", "shapes": OBJECTS}
    ),
    "json named as a column is": json.dumps({"qkv": [OBJECTS[0]], "gate_up": str(PROBLEMS[1])}),
    "a unit among spaces": "id M (rows) N K dtype\n1 16 4096 1024 bf16\n2 3 640 2048 half",
    "spaces and a blank type": "layer m n k dtype\n1 16 4096 1024\n2 3 640 2048 half",
    "json of text": json.dumps([str(problem) for problem in PROBLEMS]),
}


@pytest.mark.parametrize("how", SAVED)
def test_a_list_reads_the_same_however_it_was_saved(read, how):
    workload = read(SAVED[how])
    assert workload.problems == PROBLEMS
    assert not workload.skipped


@pytest.mark.parametrize(
    ("mark", "encoding"),
    [
        *(("", name) for name in ("utf-8", "cp1252")),
        *(("\ufeff", name) for name in ("utf-8", "utf-16-le", "utf-16-be", "utf-32-le")),
    ],
)
def test_every_character_survives_its_encoding(read, mark, encoding):
    table = f"{mark}layer;m;n;k\r\nÉ € ñ;16;4\xa0096;1024\r\n"
    assert read(table.encode(encoding)).layers == {PROBLEMS[0]: {"É € ñ": None}}
    assert read(f"{mark}16×4096×1024".encode(encoding)).problems == PROBLEMS[:1]


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ("1,64,64,torch.int16", "'torch.int16'"),
        ("1,64,64,float8_e5m2", "'float8_e5m2'"),
        ("-1,64,64,bf16", "m must be between"),
        ("1,64.5,64,bf16", "n must be a whole number, not '64.5'"),
        ("1,64,1.000,bf16", "thousands or a fraction"),
        ("Total,64,64,", "sums up the others"),
        ("1,64,,bf16", "no value for k"),
        ("1,4,096,64,bf16", "5 values under 4 headings"),
    ],
)
def test_a_bad_row_is_reported_with_its_line_and_the_rest_goes_on(read, row, reason):
    workload = read(f"Title\n\nm,n,k,dtype\n{row}\n2,8,8,bf16")
    assert workload.problems == [Problem(2, 8, 8)]
    (line,) = workload.skipped
    assert line.startswith("w:4: ") and reason in line


@pytest.mark.parametrize("header", ["layer name M N K us", "op M N K us"])
def test_sizes_do_not_slip_into_other_columns(read, header):
    workload = read(f"{header}\n{'qkv' * ('name' in header)}  16 4096 1024 32")
    (line,) = workload.skipped
    assert not workload.problems and "fewer values than headings" in line


def test_three_numbers_under_a_name_are_a_shape_only_among_their_like(read):
    workload = read('{"qkv": [1, 64, 32], "k": [2, 8, 8], "dtype": "bf16"}')
    assert workload.layers == {Problem(1, 64, 32): {"qkv": None}, Problem(2, 8, 8): {"k": None}}
    assert not read('{"batch_size": [1, 16, 64]}').problems
    for other in ('"batch_size": [1, 16, 64]', '"sorted_by": ["n", "k", "m"]'):
        assert read(f'{{{other}, "gate_up": [[2, 8, 8]]}}').problems == [Problem(2, 8, 8)]


def test_a_header_that_looks_like_a_comment_serves_where_there_is_no_other(read):
    assert read("# op,N,K\nqkv,4096,1024", m=(7,)).problems == [Problem(7, 4096, 1024)]


def test_fields_beside_a_json_list_are_not_passed_over(read):
    def beside(**fields):
        return read(json.dumps(fields | {"shapes": [[1, 64, 256]]}))

    workload = beside(name="mine", batch_size=8, weight_dtype="int4", group_size=32, bias=True)
    assert workload.layers == {Problem(1, 64, 256, "w4a16", group_size=32, bias=True): {}}
    assert "'quantisation' is not read" in "".join(beside(quantisation="int4").notes)


def test_a_broken_json_line_costs_only_itself(read):
    workload = read('{"m": 1, "n"\n{"m": 1, "n": 8, "k": 8}\n[2, 8, 8]\n')
    assert workload.problems == [Problem(1, 8, 8), Problem(2, 8, 8)]
    assert list(workload.skipped) == ["w:1: not valid JSON"]


def test_further_columns_reach_the_problem(read):
    workload = read(
        "B,M,N,K,bias,dtype,outdtype,q_dtype_w,transB,type\n"
        "4,1,64,128,True,bf16,torch.float32,,N,attention\n"
        "1,1,64,128,False,fp16,,int4,T,\n"
        "1,1,64,128,,,,,,tf32\n"
    )
    assert workload.problems == [
        Problem(1, 64, 128, batch=4, bias=True, out_dtype="fp32", b_order="row"),
        Problem(1, 64, 128, "w4a16", a_dtype="fp16"),
        Problem(1, 64, 128, "tf32"),
    ]


def test_the_dtype_option_fills_gaps_only_and_an_assumption_is_stated(read):
    text = "m,n,k,dtype\n1,128,128,\n2,128,128,fp16"
    assert [problem.dtype for problem in read(text, dtype="fp8").problems] == ["fp8", "fp16"]
    assert "taken as bf16" in next(iter(read(text).notes))


def test_a_type_is_never_passed_over_in_silence(read):
    (line,) = read("m,n,k,dtype,dtype_w\n1,64,128,bf16,int2").skipped
    assert "'int2'" in line
    (note,) = read("m,n,k,dtype,quantisation,kernel\n1,64,128,bf16,int8,fp16_tn").notes
    assert "'quantisation' is not read" in note


def test_duplicates_merge_and_keep_their_names(read):
    workload = read("layer,m,n,k\nq,1,8,8\nk,1,8,8\nq,1,8,8")
    assert {problem: [*names] for problem, names in workload.layers.items()} == {
        Problem(1, 8, 8): ["q", "k"]
    }


def test_a_list_of_weights_takes_its_m_from_the_option(read):
    assert read("n,k\n8,16", m=(1, 4)).problems == [Problem(1, 8, 16), Problem(4, 8, 16)]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "empty"),
        ("16,4096,4096\n", "no header"),
        ("n,k\n8,8", "no column m"),
        ("m,n,k,M\n1,2,3,4", "two columns for m"),
        ('m,n,k\n1,8,8\n"2,8,8\n3,8,8', "line 3: a quotation mark is never closed"),
        ('[{"m": 1,\n', "not valid JSON at line 2"),
        ("[" * 100_000, "nested too deeply"),
        ('{"a": 1}', "neither a model's config nor shapes"),
        (b"PK\x03\x04", "save the shapes as CSV"),
        (b"\x00\x01\x02", "not a text file"),
    ],
    ids=lambda value: str(value)[:16],
)
def test_a_file_that_is_no_list_is_refused_by_name(read, content, cause):
    with pytest.raises(WorkloadError, match=f"^w: .*{cause}"):
        read(content)


def test_a_file_past_the_limit_is_refused(read, monkeypatch):
    monkeypatch.setattr(files, "MAX_FILE_BYTES", len(CLEAN) - 1)
    with pytest.raises(WorkloadError, match="larger than the limit"):
        read(CLEAN)


def test_a_printed_problem_is_a_workload():
    problem = Problem(9, 64, 256, "fp8", scaling="channel", groups=4, activation="gated_silu")
    assert read_workloads([str(problem), "9X64×256"], Options()).problems == [
        problem,
        Problem(9, 64, 256),
    ]


@given(st.lists(st.sampled_from([*'mnk,;\t"\n 1-.e[]{}:x', "m,n,k\n", '"m":', "dtype"])))
def test_no_text_crashes_the_reader(read, pieces):
    with suppress(WorkloadError):
        workload = read("".join(pieces))
        assert workload.problems or workload.skipped


def test_a_bias_may_be_given_by_its_length(read):
    cells = ["4096", "[4096]", "4,096", "1", "yes", "0", "None", ""]
    text = "m;n;k;Bias\n" + "".join(f"{m};4096;64;{cell}\n" for m, cell in enumerate(cells, 1))
    assert [problem.bias for problem in read(text).problems] == [True] * 5 + [False] * 3


def test_an_assumed_scaling_is_noted(read):
    assert "block scales" in "".join(read("m,n,k,dtype\n1,128,128,fp8").notes)
    assert not read("m,n,k,dtype,scaling\n1,128,128,fp8,block").notes


def test_the_group_size_option_is_for_4_bit_rows_without_one(read):
    text = "m,n,k,dtype,group_size\n1,64,256,w4a16,\n2,64,256,w4a16,64\n3,64,256,bf16,"
    assert [each.group_size for each in read(text, group_size=32).problems] == [32, 64, None]


@pytest.mark.parametrize(
    "text",
    [
        lambda rows: "m,n,k\n" + "\n1,2,3\n" * rows,
        lambda rows: "# Shapes\n" + "1x2x3\n" * rows,
        lambda rows: json.dumps([[1, 2, 3]] * rows, indent=1),
    ],
)
def test_rows_are_counted_against_a_limit(read, monkeypatch, text):
    monkeypatch.setattr("gemmtune_server.workloads.workload.MAX_PROBLEMS", 5)
    assert len(read(text(5)).problems) == 1
    with pytest.raises(WorkloadError, match="6 rows are more than the limit of 5"):
        read(text(6))
