"""The README and CONTRIBUTING.md lie outside docs/, and are pages of the site too."""

from pathlib import Path
from typing import Any

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

_PAGES = {"README.md": "index.md", "CONTRIBUTING.md": "contributing.md"}


def on_files(files: Files, config: MkDocsConfig) -> Files:
    for source, page in _PAGES.items():
        text = Path(config.config_file_path).with_name(source).read_text(encoding="utf-8")
        text = text.replace("](docs/", "](").replace("](CONTRIBUTING.md", "](contributing.md")
        files.append(File.generated(config, page, content=text))
    return files


def on_page_markdown(markdown: str, **_: Any) -> str:
    """Links are written as they work in the repository."""
    for source, page in _PAGES.items():
        markdown = markdown.replace(f"../{source}", page)
    return markdown
