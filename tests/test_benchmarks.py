"""The benchmarks that need a GPU for their figures still run, at a small size, on the CPU."""

import re

import pytest
from support.common import run_script


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "expected_rows"),
    [
        ("model.py --rounds 1 --small", ["transformers"]),
        ("training.py --layers 1 --batch 1 --rounds 1 --mlp-divisor 16", ["dvla", "transformers"]),
        ("ops.py --quick", ["mask_embed", "mask_embed, bf16", "mask_embed + backward", "draw_boxes", "fade"]),
    ],
)
def test_benchmark_prints_positive_figures(command, expected_rows):
    result = run_script(*f"tests/bench/{command}".split(), CUDA_VISIBLE_DEVICES="")
    assert result.returncode == 0, result.stderr
    rows = dict(re.findall(r"^\| ([^|]+) \| (\d.*)$", result.stdout, re.MULTILINE))
    assert list(rows) == expected_rows
    for cells in rows.values():
        figures = [float(figure) for figure in re.findall(r"[\d.]+", cells)]
        assert len(figures) >= 3 and min(figures) > 0
