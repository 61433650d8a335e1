"""Django's settings. libpq's variables name the two servers."""

import os

DATABASES = {
    "default": {
        "ENGINE": "django.db.backends.postgresql",
        "NAME": os.environ["PGDATABASE"],
        "CONN_MAX_AGE": 60,
        "OPTIONS": {"target_session_attrs": "read-write"},
    }
}
