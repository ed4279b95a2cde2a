"""The ``celery`` command, with the repository last on the path.

An installed ``celery_batches``, which may be 0.11, thus wins over the one in the checkout.
"""

import sys
from pathlib import Path

from celery.__main__ import main

if __name__ == "__main__":
    sys.path.remove(str(Path(__file__).parent))
    sys.path.append(str(Path(__file__).parents[2]))
    main()
