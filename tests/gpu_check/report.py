"""The parts of the check, and the report that their results add up to."""

import statistics
from collections import Counter, defaultdict

from tests.gpu_check.running import ROOT

_TIMED = ["tests/cuda/devices", "tests/cuda/tuning"]  # these tests expect a certain winner
_CUDA_TESTS = sorted(x.relative_to(ROOT).as_posix() for x in ROOT.glob("tests/cuda/**/test_*.py"))
PARTS = {
    "tests": [path for path in _CUDA_TESTS if not path.startswith(tuple(_TIMED))],
    "timing tests": _TIMED,
    **{
        name: [f"tests/gpu_check/check_{name}.py"]
        for name in (
            "families",
            "libraries",
            "triton",
            "sanitizer",
            "autotune",
            "backend",
            "ratios",
        )
    },
}
OUTCOMES = ("passed", "failed", "skipped", "not run")


def tally(checks):
    """Each part's counts and checks, and each operation's ratios to cuDNN or cuBLAS."""
    by_part, ratios = defaultdict(list), defaultdict(list)
    for check in checks:
        by_part[check["part"]].append({key: check[key] for key in check if key != "part"})
        if check["outcome"] == "passed" and "ratio" in (figures := check.get("figures", {})):
            ratios[figures["operation"]].append(figures["ratio"])
    outcomes = {check["outcome"] for check in checks}
    return {
        "passed": "passed" in outcomes and not outcomes & {"failed", "not run"},
        "ratios": {
            operation: {
                "problems": len(values),
                "geometric_mean": statistics.geometric_mean(values),
                "minimum": min(values),
            }
            for operation, values in ratios.items()
        },
        "parts": {
            part: {"counts": Counter(check["outcome"] for check in own), "checks": own}
            for part, own in by_part.items()
        },
    }


def summary_lines(report):
    yield f"{report['versions']['device']['name']}, {report['versions']['toolchain']}"
    for name, part in report["parts"].items():
        counts = part["counts"]
        yield f"{name}: " + ", ".join(f"{counts[x]} {x}" for x in OUTCOMES if x in counts)
        failed = [check["name"] for check in part["checks"] if check["outcome"] == "failed"]
        yield from (f"  failed: {check}" for check in failed[:10])
    for operation, ratios in report["ratios"].items():
        yield (
            f"{operation}: our kernels run at {ratios['geometric_mean']:.2f} times the speed of "
            f"{'cuBLAS' if operation == 'matmul' else 'cuDNN'} over {ratios['problems']} problems, "
            f"and {ratios['minimum']:.2f} at worst"
        )
    if report["rehearsal"]:
        yield "This was a rehearsal on the emulator, and says nothing about a GPU."
