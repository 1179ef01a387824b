"""A MkDocs hook that gives the site the layout of the repository, so that the same links work in both."""

import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).resolve().parents[1]


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Put the manual under docs/, and add the README, the changelog, the page for contributors and the examples."""
    of_the_theme = [file for file in files if file.src_dir != config.docs_dir]
    paths = [f"docs/{file.src_uri}" for file in files if file.src_dir == config.docs_dir]
    paths += ["README.md", "CHANGELOG.md", "CONTRIBUTING.md"]
    pages = [File(path, str(ROOT), config.site_dir, config.use_directory_urls) for path in paths]
    examples = [File.generated(config, path, content=text) for path, text in _example_pages().items()]
    return Files([*of_the_theme, *pages, *examples])


def on_page_markdown(markdown: str, **_: object) -> str:
    """Point each link to an example at the page that shows it, since a browser would download the file."""
    link = r"(\]\((?:\.\./)*examples)/?([^)]*)\)"
    return re.sub(link, lambda found: f"{found[1]}/{found[2] or 'index'}.md)", markdown)


def _example_pages() -> dict[str, str]:
    """A page for each file, and one that lists them as a Git host does."""
    files = sorted(path for path in (ROOT / "examples").iterdir() if path.is_file() and path.name[0] != ".")
    pages = {"examples/index.md": "# Examples\n\n" + "".join(f"- [{path.name}]({path.name}.md)\n" for path in files)}
    for path in files:
        code = path.read_text(encoding="utf-8")
        pages[f"examples/{path.name}.md"] = f"# {path.name}\n\n````{path.suffix[1:]}\n{code}\n````\n"
    return pages
