"""Each example runs, and prints what it promises."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.oracles import CPU_ONLY

EXAMPLES = sorted(Path(__file__).parents[2].glob("examples/*.py"))
EXAMPLES.sort(key=lambda path: path.stem != "quickstart")  # the default run takes the first

EXPECTED_OUTPUT = {
    "digits_cnn": r"broadax .* (8[5-9]|9\d)\.\d%\nstock JAX",
    "find_the_bug": r"outer  find_the_bug\.py:.*after the fix: \[1\.0, -2\.0, 0\.5\]",
    "finetune_distilgpt2": r"step 1 +(\d\.\d\d)\d+ +\1\d+\n"
    r".*step 2 +(\d\.\d\d)\d+ +\2\d+\npeak memory",
    "kernel_density": r"stock JAX .* loss (\S+)\n +broadax .* loss \1\n.*step 3 .* loss -3\.[34]",
    "pallas_kernel": "elementwise: .* match.*sum_like: .* match",
    "precise_flax": r"layers_0/bias +\d\d\.\d% +0\.\d%",
    "quickstart": r"tiles 1 of 1 .* \d{3} MiB.* is (\S+)\n +bx.fast +\d\d? MiB.* is \1\n"
    r".*accidental broadcast at .*x @ weights - y.*stock JAX +256\n +bx.precise +32768",
    "stft": "bins match.*inverse restores.*derivative.*matches",
    "train_on_a_mesh": r"stock JAX +(9|1\d)\.\d GiB.*bx.fast +[12]\.\d GiB"
    r".*stock JAX +(8\.\d)[^\n]* (7\.\d)\d+\n +bx.fast +\2[^\n]* \3\d+\n",
    "two_processes": "worker 1.*they match",
}


@pytest.mark.parametrize("script", EXAMPLES, ids=lambda path: path.stem)
def test_example(script, tmp_path):
    command = [sys.executable, script]
    if script.stem == "finetune_distilgpt2":
        pytest.importorskip("tokenizers", reason="needs the `pretrained` extra")
        command += "--steps", "2", "--batch", "1", "--length", "384"
    output = subprocess.check_output(command, cwd=tmp_path, env=CPU_ONLY, text=True, timeout=600)
    assert re.search(EXPECTED_OUTPUT[script.stem], output, re.S), output
