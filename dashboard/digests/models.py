from django.conf import settings
from django.db import models


class Subscription(models.Model):
    user = models.OneToOneField(settings.AUTH_USER_MODEL, models.CASCADE, primary_key=True, related_name="+")
    wanted = models.BooleanField(null=True)  # None: they have not chosen, and get it while they lead a project
    last_week = models.DateField(null=True)  # the Monday of the last week that was looked at for them


class Progress(models.Model):
    """The one row says up to which week everyone has had their digest."""

    id = models.SmallIntegerField(primary_key=True, default=1)
    last_week = models.DateField()  # its Monday
