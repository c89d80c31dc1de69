#!/usr/bin/env python
import os
import sys

if __name__ == "__main__":
    os.environ.setdefault("DJANGO_SETTINGS_MODULE", "dashboard.settings")
    from django.conf import settings
    from django.core.exceptions import ImproperlyConfigured
    from django.core.management import execute_from_command_line

    try:
        settings.HOME  # noqa: B018  # loads them
    except ImproperlyConfigured as error:
        sys.exit(f"gpudeck: {error}")
    execute_from_command_line(sys.argv)
