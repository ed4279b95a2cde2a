"""The settings of a Django project that keeps Celery's results in its database."""

import json
import os

SECRET_KEY = "for tests"
USE_TZ = True
INSTALLED_APPS = ["django_celery_results"]
SETUP = json.loads(os.environ["T_SETUP"])
DATABASES = {
    "default": SETUP["conf"].get("t_database")
    or {"ENGINE": "django.db.backends.sqlite3", "NAME": os.path.join(SETUP["folder"], "django.db")}
}
