"""The ``celery`` command, with the repository last on the path.

An installed ``celery_batches``, which may be 0.11, thus wins over the one in the checkout.
"""

import os
import sys
from pathlib import Path
from types import SimpleNamespace

from celery.__main__ import main

if __name__ == "__main__":
    sys.path.remove(str(Path(__file__).parent))
    sys.path.append(str(Path(__file__).parents[2]))
    # The AMQP shell and other packages' commands take up to half of a worker's start-up to import.
    # The benchmark keeps them, for they count toward its memory.
    if "PYTEST_CURRENT_TEST" in os.environ:
        sys.modules["click_repl"] = SimpleNamespace(register_repl=lambda group: None)
        sys.modules["click_plugins"] = SimpleNamespace(with_plugins=lambda _: lambda group: group)
    main()
