from django.db import models


class Heartbeat(models.Model):
    """When beat, or any worker of one queue, was last known to be alive."""

    process = models.CharField(max_length=16, primary_key=True)
    host = models.CharField(max_length=255)
    at = models.DateTimeField()  # by the database's clock, the one that all hosts share
    own_clock = models.DateTimeField()  # the same moment by its host's
