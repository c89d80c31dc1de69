"""The prices, budgets and reclaim policy that an admin would have set."""

from decimal import Decimal

from dashboard.accounts.models import User
from dashboard.alerts.models import IndexOrder, Mode, Policy
from dashboard.demo.simulation.hardware import A100, H100, H200, L4, L40S, V100, Platform
from dashboard.demo.simulation.people import ADMIN, RESEARCHER
from fleet.models import Provider
from jobs.usage.models import Budget, Period, Price

EUROS_AN_HOUR = {H100: "2.40", A100: "1.30", V100: "0.45", H200: "3.10", L40S: "0.90", L4: "0.35"}
# GPU-hours allowed for each GPU of the fleet.
PROJECT_MONTH, RESEARCHER_WEEK = 125, 6


def add_policies(gpus: int, researcher: User) -> None:
    Price.objects.bulk_create(
        Price(model=pool.listed_as, per_hour=Decimal(price), currency="EUR") for pool, price in EUROS_AN_HOUR.items()
    )
    Budget.objects.create(project=RESEARCHER.project, gpu_hours=PROJECT_MONTH * gpus, period=Period.MONTH)
    Budget.objects.create(user=researcher, gpu_hours=RESEARCHER_WEEK * gpus, period=Period.WEEK)
    campus = Provider.objects.get(name=Platform.SLURM)
    IndexOrder.objects.create(provider=campus, confirmed_by=ADMIN)
    Policy.objects.create(provider=campus, mode=Mode.TRIAL, changed_by=ADMIN)
