"""What the written pages say of the code, and the site that is built from them."""

import ast
import re
from pathlib import Path

from mkdocs.commands.build import build
from mkdocs.config import load_config

from raybatch.models.architectures import DECODER_ONLY, ENCODERS, SEQ2SEQ

ROOT = Path(__file__).parents[2]


def page(name):
    return (ROOT / "docs" / name).read_text(encoding="utf-8")


def strings_in_the_source():
    """With … for each value that is filled in."""
    for path in ROOT.glob("raybatch/**/*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
                node.value.value = None  # a docstring is no message
            elif isinstance(node, ast.JoinedStr):
                yield "".join(p.value if isinstance(p, ast.Constant) else "…" for p in node.values)
            elif isinstance(node, ast.Constant) and isinstance(node.value, str):
                yield node.value.replace("%s", "…")


def test_each_message_under_troubleshooting_is_in_the_source():
    source = "\n".join(strings_in_the_source())
    quoted = re.findall(r"^> (.*)", page("troubleshooting.md"), re.M)
    assert len(quoted) > 5
    assert [message for message in quoted if message not in source] == []


def test_the_page_of_models_lists_the_architectures_that_are_known():
    rows = re.findall(r"^\| \S+ \| (`.*?) \|", page("models.md"), re.M)
    listed = [set(re.findall(r"`(.*?)`", row)) for row in rows]
    assert listed == [set(SEQ2SEQ), set(DECODER_ONLY), set(ENCODERS)]


def test_the_site_loads_nothing_from_other_hosts(tmp_path):
    build(load_config(str(ROOT / "mkdocs.yml"), site_dir=str(tmp_path)))
    loading = r"""(?:\bsrc=|<link[^>]*\bhref=|url\(|@import )["']?([^"') >]+)"""
    paths = [*tmp_path.rglob("*.html"), *tmp_path.rglob("*.css")]
    loaded = {url for path in paths for url in re.findall(loading, path.read_text("utf-8"))}
    assert "report.png" in loaded
    assert [url for url in loaded if re.match(r"(https?:)?//", url)] == []
