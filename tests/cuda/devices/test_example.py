import runpy
from pathlib import Path

EXAMPLE = Path(__file__).parents[3] / "examples" / "block_size.py"


def test_the_block_size_example_tunes_and_updates_its_array_once(capsys):
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    output = capsys.readouterr().out
    assert output.count(" ok ") == 7  # the reference, and six block sizes
    assert output.endswith("y was updated exactly once\n")
