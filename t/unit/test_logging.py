import subprocess
import sys

CONFIGURED_FIRST = """
import logging
ours = logging.getLogger("celery_batches")
ours.setLevel(logging.DEBUG)
from celery_batches.run.batch import logger
assert logger.isEnabledFor(logging.DEBUG), logger.parent
"""


def test_a_logger_that_is_configured_before_the_import_is_heeded():
    """As with Django's ``LOGGING``. Celery's ``get_logger`` would go past it."""
    done = subprocess.run([sys.executable, "-c", CONFIGURED_FIRST], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
