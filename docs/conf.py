"""Sphinx settings. The build needs no network."""

import re
import sys
from pathlib import Path

from docutils import nodes

DOCS = Path(__file__).parent
sys.path.insert(0, str(DOCS.parent))

project = "celery-batches"
# tomllib needs Python 3.11.
release = re.search(r'^version = "(.+)"', (DOCS.parent / "pyproject.toml").read_text(), re.M)[1]

extensions = ["sphinx.ext.autodoc", "sphinx.ext.autosectionlabel"]
autosectionlabel_prefix_document = True
# Every release has the same headings.
suppress_warnings = ["autosectionlabel.changelog"]
exclude_patterns = ["_build", "figures/*.rst"]  # the figures are included, not pages
highlight_language = "python"
autodoc_member_order = "bysource"
autodoc_typehints = "none"
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = f"{project} {release}"
html_static_path = ["_static"]
html_css_files = ["manual.css"]
html_show_copyright = False


def wrap_figures(app, doctree):
    """Give each figure a box to scroll in, for on a phone it would shrink past reading."""
    for figure in list(doctree.findall(lambda node: isinstance(node, (nodes.image, nodes.raw)))):
        box = nodes.container(classes=["figure-box"])
        figure.parent.replace(figure, box)
        box += figure


def setup(app):
    app.connect("doctree-read", wrap_figures)
