"""The code in the README and the manual runs, and so does each example."""

import doctest
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.oracles import CPU_ONLY

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```(python|pycon)\n(.*?)^```", re.M | re.S)
PAGES = [
    p for p in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if BLOCK.search(p.read_text())
]

EXPECTED_OUTPUT = {
    "digits_cnn": r"broadax .* (8[5-9]|9\d)\.\d%\nstock JAX",
    "find_the_bug": r"outer  find_the_bug\.py:.*after the fix: \[1\.0, -2\.0, 0\.5\]",
    "kernel_density": r"stock JAX .* loss (\S+)\n +broadax .* loss \1\n.*step 3 .* loss -3\.[34]",
    "pallas_kernel": "elementwise: .* match.*sum_like: .* match",
    "precise_flax": r"layers_0/bias +\d\d\.\d% +0\.\d%",
    "quickstart": r"stock JAX +256\n +broadax +32768.* \d{3} MiB.* is (\S+)\n"
    r" +bx.fast +\d\d? MiB.* is \1\n.*accidental broadcast at .*x @ weights - y",
    "stft": "bins match.*inverse restores.*derivative.*matches",
    "two_processes": "worker 1.*they match",
}


@pytest.mark.usefixtures("default_promotion")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, tmp_path):
    names = {}
    for number, (language, code) in enumerate(BLOCK.findall(page.read_text())):
        if "import nnx" in code:
            pytest.importorskip("flax.nnx", exc_type=ImportError)
        if language == "python":
            file = tmp_path / f"block_{number}.py"  # the audit reads comments from the source
            file.write_text(code)
            exec(compile(code, file, "exec"), names)
        else:
            example = doctest.DocTestParser().get_doctest(code, names, page.name, str(page), 0)
            runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS)
            assert runner.run(example, clear_globs=False).failed == 0
            names = example.globs


@pytest.mark.parametrize("script", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.stem)
def test_example(script, tmp_path):
    output = subprocess.check_output(
        [sys.executable, script], cwd=tmp_path, env=CPU_ONLY, text=True, timeout=600
    )
    assert re.search(EXPECTED_OUTPUT[script.stem], output, re.S), output
