"""The real settings, in a home that is thrown away. Only GPUDECK_TEST_* variables choose other services."""

import atexit
import os
import shutil
import tempfile

for name in list(os.environ):
    if name.startswith(("GPUDECK_", "DATABASE_URL", "REDIS_URL")) and not name.startswith("GPUDECK_TEST_"):
        del os.environ[name]
for name in ("DATABASE_URL", "REDIS_URL"):
    os.environ[name] = os.environ.get(f"GPUDECK_TEST_{name}", "")
os.environ["GPUDECK_HOME"] = tempfile.mkdtemp(prefix="gpudeck-test-")
atexit.register(shutil.rmtree, os.environ["GPUDECK_HOME"], ignore_errors=True)

from dashboard.settings import *  # noqa: E402, F403
from dashboard.settings import DATABASES, HOME  # noqa: E402

PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]
WHITENOISE_AUTOREFRESH = True  # or each test client would index all the static files
if not os.environ["DATABASE_URL"]:
    DATABASES["default"]["TEST"] = {"NAME": HOME / "test.sqlite3"}  # a file, so that threads lock as they really do
