"""The CSV files of PyTorch's TunableOp, tuned or untuned, as lists of GEMMs."""

from __future__ import annotations

import re

from rudatune.log import log
from rudatune.offline.problems.entries import MAX_PROBLEMS, BadLine, Entry, GemmProblem
from rudatune.offline.problems.spelling import dtype_named, whole_number

_ROW = re.compile(r'^[ \t",;]{0,20}(\w{0,40}TunableOp_\w|Validator[ "]{0,5}[,;\t|])', re.I | re.M)
_OPERATOR = re.compile(r"(\w{0,40}?)TunableOp_(.{1,200})_([nt]{2})", re.I)
_SIGNATURE = re.compile(
    r"([nt]{2})_(\d+)_(\d+)_(\d+)(?:_B_(\d+))?(?:_ld_(\d+)_(\d+)_(\d+))?", re.I | re.ASCII
)
_PRODUCTS = ("gemm", "gemmandbias", "gemmstridedbatched")


def is_tunableop(text: str) -> bool:
    return _ROW.search(text, 0, 100_000) is not None


def read_tunableop(text: str) -> list[Entry]:
    """Rows that `matmul` cannot stand for, such as 8-bit ones or those with a `*`, are left out."""
    entries: list[Entry] = []
    left_out: list[str] = []
    has_begun = False
    for number, line in enumerate(text.split("\n"), start=1):
        cells = [cell.strip(' "') for cell in re.split(r"[,;\t|]", line.strip(" \t,;"))]
        has_begun = has_begun or _ROW.match(line) is not None
        is_comment = cells[0].startswith(("#", "//"))
        if not has_begun or is_comment or cells[0].lower() in ("", "validator"):
            continue
        if len(entries) + len(left_out) == MAX_PROBLEMS:
            raise BadLine(number, f"a file may list {MAX_PROBLEMS:,} problems; split it")
        try:
            entry = _entry(cells[0], cells[1] if len(cells) > 1 else "")
        except ValueError as error:
            raise BadLine(number, error) from None
        if entry is None:
            left_out.append(f"line {number}: {','.join(cells[:2]):.200}")
        else:
            entries.append(entry)
    if left_out:
        log.warning(
            "left out %d rows of other dtypes or of no fixed size (%s)", len(left_out), left_out[0]
        )
    return entries


def _entry(operator: str, signature: str) -> Entry | None:
    if not (kind := _OPERATOR.fullmatch(operator)):
        raise ValueError(f"{operator!r:.80} is no operator such as GemmTunableOp_float_TN")
    is_tf32 = kind[2].lower() == "tf32"
    try:
        dtype = "float32" if is_tf32 else dtype_named(kind[2])
    except ValueError:
        return None
    if kind[1].lower() not in _PRODUCTS or "*" in signature:  # a * stands for any size
        return None
    if not (parts := _SIGNATURE.fullmatch(signature)):
        raise ValueError(f"{signature!r:.80} is no signature such as tn_1024_64_512")
    transposes = parts[1].lower()
    if transposes != kind[3].lower():
        raise ValueError(f"the signature {signature!r:.80} has other transposes than {operator}")
    m, n, k = (whole_number(parts[group], name) for group, name in enumerate("mnk", start=2))
    lda, ldb, ldc = (whole_number(parts[group] or 1, "ld") for group in (6, 7, 8))
    problem = GemmProblem(
        m=m,
        n=n,
        k=k,
        trans_a=transposes[0] == "t",
        trans_b=transposes[1] == "t",
        batch=whole_number(parts[5], "the batch") if parts[5] else None,
        # A batch's own strides are not in the file, and its leading dimensions depend on them.
        leading=(lda, ldb, ldc) if parts[6] and not parts[5] else None,
    )
    name = signature.lower().replace("_b_", "_B_")
    return Entry(name=name, problem=problem, dtype=dtype, tf32=is_tf32)
