import os

from django.conf import settings
from django.core.wsgi import get_wsgi_application

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "dashboard.settings")
settings.DATABASES["default"]["CONN_MAX_AGE"] = 300  # web threads are few and busy; workers' are many and idle
application = get_wsgi_application()
