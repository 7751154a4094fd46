"""Gather the site's pages in build/docs: the manual, the changelog, the examples, and a navigation of them all."""

import re
import shutil
from pathlib import Path

from griffe import Extension

DOCS = Path(__file__).parent
ROOT = DOCS.parent
STAGED = ROOT / "build/docs"
FIRST_PAGES = ["index.md", "tutorial.md"]
SECTIONS = {"Guides": "guides/*.md", "Reference": "reference/*.md", "Background": "*.md", "Examples": "examples/*.md"}


class InheritFromCore(Extension):
    """`PCA` takes its docstring and two methods from `Core` by assignment, which reading the source does not show."""

    def on_package(self, *, pkg, **_):
        pca = pkg["estimator.scikit.PCA"]
        core = pkg["estimator.core.Core"]
        pca.docstring = core.docstring
        for name in [name for name, member in pca.members.items() if member.is_attribute and name in core.members]:
            del pca.members[name]


def pages():
    """Each page's text, by its place on the site. Links that leave docs/ are pointed at the pages made here."""
    for page in DOCS.glob("**/*.md"):
        text = re.sub(r"\.\./(examples/\w+)\.py\)", r"\1.md)", page.read_text("utf-8"))
        yield page.relative_to(DOCS), text.replace("../CHANGELOG.md", "changelog.md")
    yield "changelog.md", (ROOT / "CHANGELOG.md").read_text("utf-8").replace("](docs/", "](")
    for script in ROOT.glob("examples/*.py"):
        yield f"examples/{script.stem}.md", f"# {script.name}\n\n```python\n{script.read_text('utf-8')}```\n"


def link_to(page):
    title = re.search(r"^# (.*)", page.read_text("utf-8"), re.MULTILINE)[1]
    return f"- [{title}]({page.relative_to(STAGED).as_posix()})\n"


def navigation():
    lines = [link_to(STAGED / name) for name in FIRST_PAGES]
    for section, pattern in SECTIONS.items():
        lines.append(f"- {section}\n")
        lines += [f"    {link_to(page)}" for page in sorted(STAGED.glob(pattern)) if page.name not in FIRST_PAGES]
    return "".join(lines)


if __name__ == "__main__":
    shutil.rmtree(STAGED, ignore_errors=True)
    shutil.copytree(DOCS, STAGED, ignore=shutil.ignore_patterns("*.py", "__pycache__"))
    (STAGED / "examples").mkdir()
    for place, text in pages():
        (STAGED / place).write_text(text, "utf-8")
    (STAGED / "SUMMARY.md").write_text(navigation(), "utf-8")
