"""MkDocs hooks. They let one set of Markdown files read well both in the repository and in the built manual."""

import os
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel
from mkdocs.structure.pages import Page

DOCS = Path(__file__).resolve().parent
ROOT = DOCS.parent
PACKAGES = ("torch_ext", "tuning", "data", "serving")
ROOT_PAGES = ("CHANGELOG.md", "CONTRIBUTING.md")
LINK = re.compile(r"(?<=]\()(?!https?:)[^)#]+")


def on_startup(command: str, dirty: bool) -> None:
    """mkdocstrings has to see the folders under the names that they are installed as."""
    namespace = ROOT / "build/api/torchkiln"
    namespace.mkdir(parents=True, exist_ok=True)
    for name in PACKAGES:
        (namespace / name).unlink(missing_ok=True)
        (namespace / name).symlink_to(ROOT / name)


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Adds the pages that lie beside the README, and a listing of each source file that a page links to."""
    for name in ROOT_PAGES:
        files.append(File.generated(config, name, abs_src_path=str(ROOT / name)))
    targets = {
        _target(page, link) for page in files.documentation_pages() for link in LINK.findall(page.content_string)
    }
    for target in sorted(targets):
        if target.is_file() and files.get_file_from_path(uri := _uri(target)) is None:
            code = target.read_text(encoding="utf-8")
            listing = f"# {target.relative_to(ROOT)}\n\n````{target.suffix.lstrip('.')}\n{code}````\n"
            files.append(File.generated(config, uri, content=listing, inclusion=InclusionLevel.NOT_IN_NAV))
    return files


def on_page_markdown(markdown: str, page: Page, config: MkDocsConfig, files: Files) -> str:
    """Points each link at its target's place in the manual. The strict build then refuses those that have none."""
    if page.file.abs_src_path is None:  # A listing.
        return markdown
    folder = Path(page.file.src_uri).parent
    return LINK.sub(lambda link: os.path.relpath(_uri(_target(page.file, link[0])), folder), markdown)


def _target(page: File, link: str) -> Path:
    assert page.abs_src_path
    return (Path(page.abs_src_path).parent / link).resolve()


def _uri(path: Path) -> str:
    if path.is_relative_to(DOCS):
        return path.relative_to(DOCS).as_posix()
    name = path.relative_to(ROOT).as_posix()
    return name if name in ROOT_PAGES else f"source/{name}.md"
