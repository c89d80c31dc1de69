"""Sums that make a long report quick, and what energy costs at each site. Days are ordinals."""

from django.db import models

from fleet.models import Provider


class Correction(models.Model):
    """The history of a provider's nodes has changed from this day on. A later correction has a higher id."""

    provider = models.ForeignKey(Provider, models.CASCADE, related_name="+")
    day = models.IntegerField()


class ClusterDay(models.Model):
    """How a cluster's GPUs spent one past day. It holds nothing that cannot be worked out again."""

    cluster = models.CharField(max_length=32)
    day = models.IntegerField()
    stamp = models.BigIntegerField()  # a hash of what it was made from
    sums = models.BinaryField()  # a packed `days.Sums`

    class Meta:
        constraints = [models.UniqueConstraint(fields=["day", "cluster"], name="one_row_per_cluster_day")]


class EnergyDay(models.Model):
    """What a provider's cards drew in each hour of a day of UTC. It outlives the readings, and fits any time zone."""

    provider = models.ForeignKey(Provider, models.CASCADE, related_name="+", db_index=False)
    start = models.BigIntegerField()  # epoch
    cards = models.BinaryField()  # a packed list of `metering.Cards`

    class Meta:
        constraints = [models.UniqueConstraint(fields=["start", "provider"], name="one_row_per_energy_day")]


class Meter(models.Model):
    """The only row says up to when the power readings are added up."""

    until = models.BigIntegerField(default=0)  # epoch
    rewinds = models.BigIntegerField(default=0)


class Tariff(models.Model):
    """What a site's energy comes to from a day on, until its next tariff. Never edited: a change is another row."""

    TOPIC = "tariffs"

    site = models.CharField(max_length=64)
    since = models.DateField("from")
    pue = models.DecimalField("PUE", max_digits=5, decimal_places=3, null=True)
    per_kwh = models.DecimalField("price of a kWh", max_digits=12, decimal_places=5, null=True)
    currency = models.CharField(max_length=16, blank=True)
    co2_g_per_kwh = models.DecimalField("grams of CO2 for a kWh", max_digits=6, decimal_places=2, null=True)

    class Meta:
        ordering = ["site", "since"]
        constraints = [models.UniqueConstraint(fields=["site", "since"], name="one_tariff_per_day")]

    def __str__(self) -> str:
        return f"the tariff of {self.site} from {self.since}"

    @property
    def plain(self) -> dict[str, str]:
        """The figures that are set, as a person writes them."""
        figures = {name: getattr(self, name) for name in ("pue", "per_kwh", "co2_g_per_kwh")}
        return {name: f"{value.normalize():f}" for name, value in figures.items() if value is not None}

    @property
    def in_words(self) -> str:
        plain = self.plain
        parts = [f"a PUE of {plain['pue']}"] if "pue" in plain else []
        parts += [f"a price of {plain['per_kwh']} {self.currency} for a kWh"] if "per_kwh" in plain else []
        parts += [f"{plain['co2_g_per_kwh']} g of CO₂ for a kWh"] if "co2_g_per_kwh" in plain else []
        return " and ".join(filter(None, (", ".join(parts[:-1]), *parts[-1:]))) or "no figures"
