"""The manual's samples run, its links lead somewhere, and the messages that it lists exist."""

import ast
import re

import pytest

from tests.support.faults import CHECKOUT, run_script

PAGES = [CHECKOUT / "README.md", *sorted((CHECKOUT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def pages_with(language):
    return pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, language)], ids=lambda p: p.name)


@pytest.mark.slow
@pages_with("python")
def test_a_pages_samples_run_as_one_script(page, tmp_path):
    output, _ = run_script(tmp_path, "\n".join([*blocks(page, "python"), "print('reached the end')"]))
    assert output.endswith("reached the end\n")


@pages_with("py")
def test_fragments_are_python(page):
    assert all(ast.parse(fragment).body for fragment in blocks(page, "py"))


def test_each_recipe_is_the_whole_script_that_it_links_to():
    page = CHECKOUT / "docs" / "recipes.md"
    scripts = re.findall(r"\]\((\.\./examples/\w+\.py)\):$", page.read_text(), re.MULTILINE)
    assert scripts and blocks(page, "py") == [(page.parent / script).read_text() for script in scripts]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.slow
def test_every_message_in_the_troubleshooting_page_is_in_the_package():
    trees = [ast.parse(path.read_text()) for path in (CHECKOUT / "resilient_loader").rglob("*.py")]
    texts = "\n".join(str(node.value) for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant))
    ours = (CHECKOUT / "docs" / "troubleshooting.md").read_text().partition("## Errors from this loader")[2]
    listed = re.findall("`([^`]+)`", "".join(re.findall(r"^\| (.*?) \|", ours, re.MULTILINE)))
    assert listed and [message for message in listed if message not in texts] == []
