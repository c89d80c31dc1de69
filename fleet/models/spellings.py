from django.db import models


class GpuSpelling(models.Model):
    """An admin's word on what a provider's spelling of a GPU model means. It comes before what gpudeck knows."""

    MOST = 1000  # they are kept until they are removed

    spelling = models.CharField(max_length=255, unique=True)  # casefolded
    name = models.CharField("model", max_length=80)
    memory_gib = models.PositiveIntegerField("memory in GB", null=True)
    share = models.FloatField("share of a card", null=True)

    def __str__(self) -> str:
        return self.spelling
