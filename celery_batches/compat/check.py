"""Say at start-up what this Celery or broker lacks: as an error, or as one warning."""

import functools
import logging
import operator

import celery
from celery.exceptions import ImproperlyConfigured

logger = logging.getLogger(__name__)


def require(owner: object, *names: str) -> None:
    """Refuse to go on without these attributes. A name may have dots."""
    try:
        operator.attrgetter(*names)(owner)
    except AttributeError as error:
        raise ImproperlyConfigured(
            f"celery-batches cannot work with Celery {celery.__version__} and its libraries: "
            f"{error}. Install versions that it is tested with."
        ) from None


@functools.cache
def warn_once(text: str) -> None:
    logger.warning("%s", text)
