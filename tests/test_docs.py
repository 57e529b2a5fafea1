"""Runs the ```python blocks of the README and of docs/.

A page's blocks run in order as one script, in an empty directory. A block that cannot run alone
says why in its first line, `# Not run alone: <reason>`, and is only compiled.
"""

import ast
import dataclasses
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import collective
from collective.store import Store

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^ *```(?:python|py)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
OPT_OUT = re.compile(r"# Not run alone: \S")


def script(text):
    """The blocks that run, each on the lines that it has in the page."""
    lines = []
    for match in BLOCK.finditer(text):
        code = textwrap.dedent(match[1])
        compile(code, "a block", "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        if not OPT_OUT.match(code):
            lines += [""] * (text.count("\n", 0, match.start(1)) - len(lines)) + code.splitlines()
    return "\n".join(lines)


def test_blocks_keep_their_line_numbers_and_can_opt_out():
    text = "a\n```python\nx = 1\n```\n```python\n# Not run alone: y\ny\n```\n```python\nz\n```\n"
    assert script(text).split("\n") == ["", "", "x = 1", *[""] * 6, "z"]


@pytest.mark.parametrize(
    "page", [p for p in PAGES if BLOCK.search(p.read_text())], ids=lambda p: p.name
)
def test_the_examples_run(page, tmp_path):
    path = tmp_path / f"{page.stem}_page.py"
    path.write_text(script(page.read_text()))
    variables = {k: v for k, v in os.environ.items() if not k.startswith("COLLECTIVE_")}
    done = subprocess.run(
        [sys.executable, path],
        cwd=tmp_path,
        env={**variables, "PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
        timeout=100,
    )
    assert done.returncode == 0, done.stderr


def test_the_reference_has_every_option_and_an_example_of_every_call():
    reference = (ROOT / "docs/reference.md").read_text()
    examples = script((ROOT / "docs/calls.md").read_text())
    options = [field.name for field in dataclasses.fields(collective.Config)]
    assert [name for name in options if f"| `{name}` |" not in reference] == []
    for owner, kind in [("client", collective.Client), ("store", Store)]:
        calls = [name for name in vars(kind) if not name.startswith("_")]
        assert [name for name in calls if f"{owner}.{name}" not in examples] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_a_heading(page):
    for link in re.findall(r"\]\((?!https:)([^) ]+)\)", BLOCK.sub("", page.read_text())):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.is_file(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings], link


def test_each_test_that_a_promise_names_is_there():
    named = re.findall(r"\[`(test_\w+)`\]\(\.\./(.*?)\)", (ROOT / "docs/failures.md").read_text())
    assert named
    assert [name for name, path in named if f"def {name}(" not in (ROOT / path).read_text()] == []
