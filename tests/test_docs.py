"""The code in the README and the manual runs."""

import doctest
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```(python|pycon|text)\n(.*?)^```", re.M | re.S)
PAGES = [
    p for p in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if BLOCK.search(p.read_text())
]


def outline(plan):
    """A printed plan, without what depends on the device, the JAX version and the file's name."""
    return re.sub(r"of scratch on .*|: \S+ .iB|\S+\.py:\d+|(?<=tiled as) .*| ", "", plan)


@pytest.mark.usefixtures("default_promotion")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, tmp_path, capsys):
    names = {}
    for number, (language, code) in enumerate(BLOCK.findall(page.read_text())):
        if "import nnx" in code:
            pytest.importorskip("flax.nnx", exc_type=ImportError)
        if language == "python":
            file = tmp_path / f"block_{number}.py"  # the audit reads comments from the source
            file.write_text(code)
            exec(compile(code, file, "exec"), names)
        elif language == "text":
            if code.startswith("`fast`"):
                assert outline(code) in outline(capsys.readouterr().out)
        else:
            example = doctest.DocTestParser().get_doctest(code, names, page.name, str(page), 0)
            runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS)
            assert runner.run(example, clear_globs=False).failed == 0
            names = example.globs


def anchors(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("name", ["README.md", "CHANGELOG.md"])
def test_links_that_mkdocs_does_not_check(name):
    links = re.findall(r"\]\((?!http)([^)#]+)#?([^)]*)\)", (ROOT / name).read_text())
    assert links
    for path, anchor in links:
        assert (ROOT / path).exists()
        assert not anchor or anchor in anchors(ROOT / path), (path, anchor)
