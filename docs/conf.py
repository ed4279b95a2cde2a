"""Sphinx settings. The build needs no network."""

import re
from pathlib import Path

from docutils import nodes

DOCS = Path(__file__).parent

project = "celery-batches"
# tomllib needs Python 3.11.
release = re.search(r'^version = "(.+)"', (DOCS.parent / "pyproject.toml").read_text(), re.M)[1]

exclude_patterns = ["_build", "figures/*.rst"]  # the figures are included, not pages
highlight_language = "python"

INCLUDED_IN = {"figures/benchmark": "performance", "figures/chaos": "guarantees"}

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


def link_pages(app, doctree):
    """Pages link to each other's files, so that they can be read and followed without a build."""
    for link in doctree.findall(nodes.reference):
        if found := re.fullmatch(r"([\w/-]+)\.rst(#.+)?", link.get("refuri", "")):
            link["refuri"] = f"{INCLUDED_IN.get(found[1], found[1])}.html{found[2] or ''}"


def setup(app):
    app.connect("doctree-read", link_pages)
    app.connect("doctree-read", wrap_figures)
