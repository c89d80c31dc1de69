from django.db import models

from fleet.models import Provider


class HubName(models.Model):
    """An owner at a scheduler who has run a hub's server there, and has the same name at the hub."""

    provider = models.ForeignKey(Provider, models.CASCADE, related_name="+", db_index=False)
    hub = models.ForeignKey(Provider, models.CASCADE, related_name="+")
    name = models.CharField(max_length=255)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["provider", "name", "hub"], name="one_row_per_hub_name")]
