"""The manual's pages agree with the code, and read as plain files."""

import re
import runpy
import subprocess
import sys
import textwrap

import pytest
from celery import Celery

import celery_batches
from celery_batches import SimpleRequest, batch_task, signals, testing
from t.harness.programs import ROOT

DOCS = ROOT / "docs"


def code_in(page):
    text = (DOCS / f"{page}.rst").read_text()
    return list(map(textwrap.dedent, re.findall(r"code-block:: python\n((?:\n|   .*\n)+)", text)))


def test_the_table_of_options_is_current():
    page = runpy.run_path(DOCS / "write_options.py")["page"]()
    assert (DOCS / "options.rst").read_text() == page, "run python docs/write_options.py"


def test_the_tests_on_the_testing_page_pass(tmp_path):
    (tmp_path / "test_page.py").write_text("".join(code_in("testing")))
    command = [sys.executable, "-m", "pytest", "-q", tmp_path]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert "4 passed" in done.stdout, done.stdout


@pytest.mark.parametrize("page", ["webhooks", "index-sync", "serving", "reminders", "long-jobs"])
def test_a_jobs_page_has_the_whole_program_that_is_tested(page):
    program = ROOT / "examples" / f"{page.replace('-', '_')}.py"
    assert code_in(page)[0].strip() == program.read_text().strip()


def test_the_metrics_are_served_as_in_the_example():
    assert code_in("monitoring")[0].strip() in (ROOT / "examples" / "monitoring.py").read_text()


def test_the_changed_schema_reads_both_forms():
    recipe = {"__name__": __name__}
    exec(next(code for code in code_in("deploying") if "class Order" in code), recipe)
    order = recipe["Order"]

    @batch_task(app=Celery(broker="memory://", set_as_current=False), shared=False, flush_every=2)
    def cents(requests: list[SimpleRequest[order]]):
        return [request.payload.cents for request in requests]

    with testing.fake_worker(cents):
        old = cents.delay({"tenant": "acme", "euros": 19.99})
        new = cents.delay(order(tenant="acme", cents=5))
        assert (old.get(), new.get()) == (1999, 5)


def test_the_api_page_has_every_public_name():
    literals = re.findall(r"``(.+?)``", (DOCS / "api.rst").read_text())
    names = {*celery_batches.__all__, *signals.__all__, *testing.__all__}
    assert names - set(re.findall(r"\w+", " ".join(literals))) == set()


def test_every_link_leads_to_a_file_and_a_label_in_it():
    links = [
        (page.parent / name, label)
        for page in (ROOT / "README.rst", *DOCS.glob("*.rst"))
        for name, label in re.findall(r"<([\w./-]+\.rst)#?([\w-]*)>`_", page.read_text())
    ]
    assert links
    for target, label in links:
        text = target.read_text()
        assert not label or f".. _{label}:" in text, (target, label)
