"""The Sphinx configuration. The source directory is the repository's root.

The pages are plain Markdown. The hooks here derive the site's navigation from index.md, so that no
page of the manual needs a Sphinx directive.
"""

import re
from pathlib import Path

from pygments.lexers.special import TextLexer

import mtdist

project = "mtdist"
release = mtdist.__version__
extensions = ["myst_parser", "numpydoc", "sphinx.ext.autodoc"]

root_doc = "docs/index"
include_patterns = ["*.md", "docs/**.md", "deploy/**.md", "examples/*.md"]
exclude_patterns = [".*", "build"]
myst_heading_anchors = 4
highlight_language = "text"
smartquotes = False  # it would turn the hyphens of an option into a dash

default_role = "py:obj"
autodoc_default_options = {"members": True, "inherited-members": True}
autodoc_member_order = "bysource"
autodoc_typehints = "none"  # the docstrings give the types
autodoc_preserve_defaults = True
numpydoc_show_class_members = False
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = f"mtdist {release}"
html_show_copyright = False
html_copy_source = False


def add_navigation(app, docname, source):
    """Append a hidden table of contents for each section of the index, with the pages it lists."""
    if docname != root_doc:
        return
    for section in source[0].split("\n## ")[1:]:
        caption = section.partition("\n")[0]
        links = re.findall(r"^- \[(.+?)\]\((.+?)\.md\)", section, re.MULTILINE)
        entries = "".join(f"{title} <{path}>\n" for title, path in links)
        source[0] += f"\n```{{toctree}}\n:hidden:\n:caption: {caption}\n\n{entries}```\n"


def resolve_directory_links(app, docname, source):
    """Point each link to a directory at its README.md, which a repository browser would show."""
    directory = Path(app.srcdir, docname).parent

    def replace_link(match):
        has_readme = (directory / match[1] / "README.md").is_file()
        return f"]({match[1].rstrip('/')}/README.md)" if has_readme else match[0]

    source[0] = re.sub(r"\]\(([\w./-]+)\)", replace_link, source[0])


def skip_foreign_members(app, kind, name, member, skip, options):
    """Leave out what a class inherits from scikit-learn or the standard library."""
    function = member.fget if isinstance(member, property) else member
    module = getattr(function, "__module__", None) or ""
    return None if module.startswith("mtdist") else True


def write_redirect(app, exception):
    """Make the site's root open the index."""
    page = f'<!doctype html><meta http-equiv="refresh" content="0; url={root_doc}.html">'
    Path(app.outdir, "index.html").write_text(page)


def setup(app):
    app.add_lexer("csv", TextLexer)
    app.connect("source-read", add_navigation)
    app.connect("source-read", resolve_directory_links)
    app.connect("autodoc-skip-member", skip_foreign_members)
    app.connect("build-finished", write_redirect)
