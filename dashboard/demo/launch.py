"""`gpudeck up --demo`: an ordinary gpudeck, with the simulated providers and the backfill as two more children."""

import secrets
import time
from datetime import date, timedelta
from decimal import Decimal

from django.conf import settings
from django.contrib.auth.hashers import PBKDF2PasswordHasher
from django.db import connection
from django.utils import timezone

from dashboard.accounts.models import ApiToken, User
from dashboard.announcements import forms as announcements
from dashboard.announcements.models import Announcement, HelpLink
from dashboard.billing.changes import add_price, save_budget
from dashboard.billing.forms import BudgetForm
from dashboard.demo.simulation.hardware import A100, H100, H200, L4, L40S, V100, Platform, Scenario, build_nodes
from dashboard.demo.simulation.workloads import ADMIN, DEPARTMENTS, LEAD, LED_DEPARTMENT, RESEARCHER
from dashboard.demo.simulator import Settings, listen, provider_settings
from dashboard.ops.settings_history import record_settings
from dashboard.reclaim.forms import FIRST, LATER, audit_values
from dashboard.reclaim.models import IndexOrder, Mode, Policy
from dashboard.reservation_requests.models import ReservationRequest
from dashboard.runtime.supervisor import Child, local_address, supervise
from dashboard.wall.models import Display
from fleet import audit, catalog
from fleet.config import adapter_for, save_provider, validate
from fleet.models import GpuSpelling, ProjectSettings, Provider
from fleet.permissions import Role
from fleet.projects import rights_changed
from jobs.capacity.models import Tariff
from jobs.capacity.tariffs import set_tariff
from jobs.usage.models import Budget, Period, Price

# A random password needs few rounds, and Django's default would slow the start. Signing in rehashes it with that.
HASH_ROUNDS = 10_000

EUROS_AN_HOUR = {H100: "2.40", A100: "1.30", V100: "0.45", H200: "3.10", L40S: "0.90", L4: "0.35"}
TARIFFS = {Platform.SLURM: ("1.35", "0.24", 310), Platform.KUBERNETES: ("1.15", "0.19", 120)}  # PUE, EUR and g of CO2
# GPU-hours allowed for each GPU of the fleet.
PROJECT_MONTH, RESEARCHER_WEEK = 125, 6
DEPARTMENT_QUARTER = 700
GRANT_EUROS = 900  # for each GPU too
HASTY_WINDOWS = (120, 180, 300)  # seconds to each warning and to the stop, so that a visitor can watch reclaim


def run_demo(host: str, port: int, gpus: int, seed: int) -> None:
    scenario = Scenario(int(time.time()), gpus, seed)
    # Ours, so that no poll finds the port closed, and a restarted simulator has the same one.
    with listen() as listener:
        token = secrets.token_urlsafe(24)
        admin, researcher, password = add_people()
        with audit.acting_as(audit.Author(admin.username, "web", admin.pk)):
            providers = provider_settings(gpus, listener.getsockname()[1], token)
            providers[Platform.SLURM]["simulated_logs"] = True
            add_providers(providers)
            add_policies(gpus, researcher)
            add_departments(gpus)
            add_announcement(local_address(host, port))
            if H100 in build_nodes(gpus):
                add_request(researcher)
            wall = Display.add("Demo wall")
        with audit.acting_as(audit.Author(researcher.username, "web", researcher.pk)):
            report_token = ApiToken.issue(researcher, "training runs", report_only=True)
        record_settings()
        address = local_address(host, port)
        fleet = ["--gpus", str(gpus), "--seed", str(seed), "--epoch", str(scenario.epoch)]
        simulator = Child(
            "The simulator",
            ["simulate", *fleet, "--socket", str(listener.fileno()), "--report-to", address],
            settings.HOME,
            sockets=(listener.fileno(),),
            environment={
                "GPUDECK_SIMULATOR_TOKEN": token,
                "GPUDECK_TOKEN": report_token,
            },
        )
        greeting = [
            f"The gpudeck demo is running at {address}/",
            f"Its {gpus:,} GPUs are simulated. Its data is in {settings.HOME}, until Ctrl-C stops it.",
            "",
            f"Sign in as {admin.username}, or as {researcher.username}, a researcher with jobs.",
            f"{LEAD.name} leads the department {LED_DEPARTMENT}, and has the same password.",
            f"  Password: {password}",
            "The wall display needs no sign-in:",
            f"  {address}{wall}",
        ]
        backfill = Child("The backfill", ["backfill", *fleet], settings.HOME, once=True)
        connection.close()
        supervise(settings.HOME, host, port, lambda: "\n".join(greeting), [simulator, backfill])


# What an admin would have set up: providers, people, prices, budgets and reclaim policies.


def add_providers(providers: Settings) -> None:
    for name, values in providers.items():
        adapter = adapter_for(values["kind"])
        given = {key: value for key, value in values.items() if key != "kind"}
        save_provider(name, adapter, validate(name, adapter, given, settings.HOME, {}))


def add_people() -> tuple[User, User, str]:
    """The admin, the researcher, and the password that they share with the lead."""
    password = secrets.token_hex(8)
    hasher = PBKDF2PasswordHasher()
    hashed = hasher.encode(password, hasher.salt(), HASH_ROUNDS)
    admin, researcher, _ = (
        User.objects.create(username=name, email=f"{name}@example.org", password=hashed, role=role)
        for name, role in ((ADMIN, Role.ADMIN), (RESEARCHER.name, Role.RESEARCHER), (LEAD.name, Role.RESEARCHER))
    )
    return admin, researcher, password


def add_policies(gpus: int, researcher: User) -> None:
    today = timezone.localdate()
    month = today.replace(day=1)
    for pool, price in EUROS_AN_HOUR.items():
        add_price(Price(model=pool.listed_as, per_hour=Decimal(price), currency="EUR"))
    for since, price in ((month, "2.20"), ((month + timedelta(days=31)).replace(day=1), "2.05")):
        add_price(Price(model=H100.listed_as, per_hour=Decimal(price), currency="EUR", since=since))
    for site, (pue, per_kwh, grams) in TARIFFS.items():
        tariff = Tariff(site=site, since=date(today.year - 1, 1, 1), currency="EUR", co2_g_per_kwh=grams)
        tariff.pue, tariff.per_kwh = Decimal(pue), Decimal(per_kwh)
        set_tariff(tariff, correct_past=False)
    _save(Budget(), project=RESEARCHER.project, gpu_hours=PROJECT_MONTH * gpus, period=Period.MONTH)
    days = {"first_day": today - timedelta(days=28), "last_day": today + timedelta(days=152)}
    _save(Budget(), project=RESEARCHER.project, money=GRANT_EUROS * gpus, currency="EUR", period=Period.DATES, **days)
    budget = Budget()
    for hours in (RESEARCHER_WEEK - 2, RESEARCHER_WEEK):  # so that the audit log has a change to show
        _save(budget, user=researcher.pk, gpu_hours=hours * gpus, period=Period.WEEK)
    campus = Provider.objects.get(name=Platform.SLURM)
    IndexOrder.objects.create(provider=campus, confirmed_by=ADMIN)
    GpuSpelling.objects.create(spelling="v100", name="V100", memory_gib=32)
    catalog.changed()
    windows = dict(zip(FIRST + LATER, 2 * HASTY_WINDOWS, strict=True))
    for policy in (Policy(mode=Mode.TRIAL), Policy(project=RESEARCHER.project, mode=Mode.ENFORCE, **windows)):
        policy.provider, policy.changed_by = campus, ADMIN
        with audit.changing("policy", policy, audit_values):
            policy.save()


def add_departments(gpus: int) -> None:
    """Slurm gives the tree. The lead is its coordinator there, and is named too, so that he leads it everywhere."""
    for number, name in enumerate(DEPARTMENTS, 1):
        row = ProjectSettings.objects.create(key=name, name=name, cost_centre=f"4{number}00")
        if name == LED_DEPARTMENT:
            row.leads.create(user=User.objects.get(username=LEAD.name))
            for project in DEPARTMENTS[name]:  # which confirms that the like-named namespaces belong to it too
                ProjectSettings.objects.create(key=project, name=project, parent=name)
    rights_changed()
    today = timezone.localdate()
    days = {"first_day": today - timedelta(days=28), "last_day": today + timedelta(days=62)}
    grant = {"gpu_hours": DEPARTMENT_QUARTER * gpus, "period": Period.DATES, **days}
    _save(Budget(), project=LED_DEPARTMENT, confirmed=LED_DEPARTMENT, **grant)


def add_announcement(address: str) -> None:
    ends_at = timezone.now() + timedelta(days=7)
    text = "Scratch files that are older than 60 days will be deleted at the end of next week."
    announcements.save(Announcement(text=text, ends_at=ends_at))
    announcements.save(HelpLink(label="Help desk", url="mailto:gpu-help@example.org", on_walls=True))
    announcements.save(HelpLink(label="API reference", url=f"{address}/api/v1/docs"))


def add_request(researcher: User) -> None:
    """For the admin to decide on. It starts after every job that runs now has reached its limit."""
    start = timezone.localtime().replace(hour=8, minute=0, second=0, microsecond=0) + timedelta(days=4)
    ReservationRequest.objects.create(
        provider=Provider.objects.get(name=Platform.SLURM),
        partition=H100.partition,
        model=H100.listed_as,
        gpus=H100.per_node,
        starts_at=start,
        ends_at=start + timedelta(days=2),
        project=RESEARCHER.project,
        user=researcher,
        requester=researcher.username,
        reason="The last ablations for a paper that is due next week",
    )


def _save(budget: Budget, **values: object) -> None:
    form = BudgetForm(budget, values)
    if not save_budget(form):
        raise ValueError(form.errors.as_text())
