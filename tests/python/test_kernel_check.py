"""The kernel check fails when the CUDA sources and their Rust declarations drift apart, or a kernel no longer suits a card."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import BUILD, ROOT


def check_after(tmp_path: Path, file: str, old: str, new: str) -> subprocess.CompletedProcess[str]:
    """Checks one file of a copy of the kernels, in which some text is replaced."""
    kernels = shutil.copytree(ROOT / "kernels", tmp_path / "kernels")
    text = (kernels / file).read_text()
    assert old in text
    (kernels / file).write_text(text.replace(old, new))
    options = ["--build", str(BUILD), "--kernels", str(kernels), "--target", "sm_86", str(kernels / file)]
    return subprocess.run([sys.executable, ROOT / "tools/check_kernels.py", *options], capture_output=True, text=True)


def test_a_change_that_keeps_the_layout_passes(tmp_path: Path) -> None:
    result = check_after(tmp_path, "sampling/tokens.cu", "i32 forced;", "int forced;")
    assert result.returncode == 0 and "tokens.cu: 1 variants, ok" in result.stdout, result


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("sampling/tokens.cu", "f32 score, token,", "f32 token, score,", "in Rust, OFFSET(Candidate, score) is 0"),
        ("sampling/tokens.cu", "u64 key;", "u64 key, extra;", "in Rust, sizeof(Draw) is 32"),
        ("sampling/tokens.cu", "i32 forced;", "short forced;", "in Rust, sizeof(Draw::forced) is 4"),
        ("norm/add_norm.cu", "BIAS,", "SPARE, BIAS,", "in Rust, BIAS is 0"),
        ("sampling/tokens.cu", "sample_tokens(", "draw_tokens(", "Rust declares ['sample_tokens',"),
        ("gemm/mma.cu", "{gemm_stages}", "5", "bytes of shared memory are more than the card's 101376"),
        ("gemm/mma.cu", "// shared:", "// blocks: 2\n// shared:", "2 x 98"),
        ("gemm/mma.cu", "TILE_COLUMNS < 128 ? 2 : 1)", "2)", "spills in a main loop"),
    ],
)
def test_a_mismatch_fails(tmp_path: Path, file: str, old: str, new: str, message: str) -> None:
    result = check_after(tmp_path, file, old, new)
    assert result.returncode == 1 and message in result.stdout, result
