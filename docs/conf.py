"""Sphinx settings. The build needs no network."""

import re
import sys
from pathlib import Path

DOCS = Path(__file__).parent
sys.path[:0] = [str(DOCS / "_ext"), str(DOCS.parent)]

project = "celery-batches"
# tomllib needs Python 3.11.
release = re.search(r'^version = "(.+)"', (DOCS.parent / "pyproject.toml").read_text(), re.M)[1]

extensions = ["sphinx.ext.autodoc", "option_table"]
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
