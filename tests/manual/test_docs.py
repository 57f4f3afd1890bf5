"""The Python code in the README and the manual runs as it is printed."""

import re
from pathlib import Path

import pytest

import fastrnn
import fastrnn.torch
from fastrnn import train

ROOT = Path(__file__).parents[2]


def read(page):
    return (ROOT / page).read_text(encoding="utf-8")


def code_blocks(page):
    """Each block that needs no GPU, compiled so that a traceback shows the page's own lines."""
    text = read(page)
    for block in re.finditer(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
        if not re.search(r"import cupy|[\"']cuda|sb3_contrib", block[1]):
            lines_above = text.count("\n", 0, block.start(1))
            yield compile("\n" * lines_above + block[1], ROOT / page, "exec")


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/guide.md",
        "docs/api.md",
        "docs/frameworks.md",
        "docs/jax.md",
        "docs/scan.md",
    ],
)
def test_the_code_blocks_of_a_page_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks, names = list(code_blocks(page)), {"__name__": "__main__"}
    if not blocks:
        pytest.skip(f"{page} has no Python code")
    with fastrnn.torch.disable():  # a page may turn it on
        for block in blocks:
            exec(block, names)


def test_the_reference_has_every_public_name_and_layer_option():
    layers = [cell(1, 1) for cell in (fastrnn.LSTM, fastrnn.GRU, fastrnn.RNN)]
    names = {*fastrnn.__all__, *train.__all__, *(name for layer in layers for name in layer.config)}
    quoted = " ".join(re.findall(r"`[^`\n]+`", read("docs/api.md")))
    assert names - set(re.findall(r"\w+", quoted)) == set()


def test_the_table_of_examples_has_every_script():
    scripts = [path.name for path in (ROOT / "examples").glob("*.py")]
    assert [name for name in scripts if name not in read("docs/examples.md")] == []
