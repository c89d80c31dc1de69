from django.db import models


class Heartbeat(models.Model):
    """The last sign of life from beat, or from any worker of one queue."""

    process = models.CharField(max_length=16, primary_key=True)
    host = models.CharField(max_length=255)
    at = models.DateTimeField()  # by the database's clock, the one that all hosts share
    own_clock = models.DateTimeField()  # the same moment by its host's
