"""What providers and admins say about projects. `fleet.projects` puts the two together."""

from django.conf import settings
from django.db import models

from fleet.models.providers import Provider


class ProjectSource(models.Model):
    """One provider's account, namespace, group or workspace. It stays once it is unlisted, since usage names it."""

    provider = models.ForeignKey(Provider, models.CASCADE, related_name="+", db_index=False)
    name = models.CharField(max_length=255)  # as its jobs spell it
    listed = models.BooleanField(default=False)  # False: only jobs name it, and the rest is empty
    kind = models.CharField(max_length=32, blank=True, default="")
    description = models.CharField(max_length=255, blank=True, default="")
    parent = models.CharField(max_length=255, blank=True, default="")
    members = models.JSONField(default=list)
    coordinators = models.JSONField(default=list)
    shares = models.JSONField(default=list)  # of `Share`. They move all the time, so their topic is "shares"

    class Meta:
        constraints = [models.UniqueConstraint(fields=["provider", "name"], name="one_source_per_name")]


class ProjectSettings(models.Model):
    """What an admin has said about a name. Most projects have no such row, and a department may have nothing else."""

    key = models.TextField(unique=True)  # the name, casefolded. So are the next two
    joined_to = models.TextField(blank=True, default="")  # the project that this name is a part of
    parent = models.TextField(null=True, blank=True)  # None follows the providers, and empty is none
    name = models.CharField(max_length=255)
    description = models.CharField(max_length=255, blank=True, default="")
    cost_centre = models.CharField(max_length=64, blank=True, default="")
    lead_groups = models.JSONField(default=list, blank=True)  # of single sign-on

    def __str__(self) -> str:
        return self.name


class ProjectLead(models.Model):
    """A lead whom an admin has named."""

    project = models.ForeignKey(ProjectSettings, models.CASCADE, related_name="leads", db_index=False)
    user = models.ForeignKey(settings.AUTH_USER_MODEL, models.CASCADE, related_name="leads")

    class Meta:
        constraints = [models.UniqueConstraint(fields=["project", "user"], name="one_row_per_lead")]


class SignOnGroup(models.Model):
    """A group that a person was in at their last single sign-on."""

    user = models.ForeignKey(settings.AUTH_USER_MODEL, models.CASCADE, related_name="sign_on_groups")
    name = models.CharField(max_length=255, db_index=True)
