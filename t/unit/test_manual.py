"""The manual's generated page is current, and its tests pass as printed."""

import re
import runpy
import subprocess
import sys
import textwrap

from t.harness.programs import ROOT

DOCS = ROOT / "docs"


def test_the_table_of_options_is_current():
    page = runpy.run_path(DOCS / "write_options.py")["page"]()
    assert (DOCS / "options.rst").read_text() == page, "run python docs/write_options.py"


def test_the_tests_on_the_testing_page_pass(tmp_path):
    text = (DOCS / "testing.rst").read_text()
    blocks = re.findall(r"code-block:: python\n((?:\n|   .*\n)+)", text)
    (tmp_path / "test_page.py").write_text("".join(map(textwrap.dedent, blocks)))
    command = [sys.executable, "-m", "pytest", "-q", tmp_path]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert "4 passed" in done.stdout, done.stdout
