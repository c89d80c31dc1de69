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


def test_beat_does_not_load_the_model_of_the_queue():
    code = "import os, sys, django; os.environ['DJANGO_SETTINGS_MODULE'] = 'tests.settings'; django.setup()"
    code += "; import dashboard.beat; print('jobs.queue.blockers' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True) == "False\n"
