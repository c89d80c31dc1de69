import gc
import os
import sys
from importlib import import_module

from django.conf import settings
from django.core.wsgi import get_wsgi_application

from dashboard.runtime.proxy import as_people_reach_it

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "dashboard.settings")
settings.DATABASES["default"]["CONN_MAX_AGE"] = 300  # web threads are few and busy; workers' are many and idle
application = as_people_reach_it(get_wsgi_application())
import_module(settings.ROOT_URLCONF)
gc.freeze()  # or some request would pay for a search through all that has been imported
sys.setswitchinterval(0.001)  # beside a thread that renders, another waits this long after each of its queries
