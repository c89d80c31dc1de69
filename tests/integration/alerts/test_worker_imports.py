import subprocess
import sys

from tests.support.tools import ROOT

WORKER = """
import os, sys, django
os.environ["DJANGO_SETTINGS_MODULE"] = "tests.settings"
django.setup()
from dashboard.celery import app
from dashboard.links import link
app.loader.import_default_modules()
print(link("job", 7), *sorted({"ninja", "dashboard.api", "dashboard.urls"} & set(sys.modules)))
"""


def test_a_worker_makes_links_without_loading_the_api():
    """The API's libraries would add 18 MB to each worker."""
    assert subprocess.check_output([sys.executable, "-c", WORKER], cwd=ROOT, text=True) == "/jobs/7/\n"
