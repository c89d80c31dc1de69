import math
from typing import Any

from django.core.management.base import BaseCommand

from jobs.models import Job
from jobs.usage import ledger
from jobs.usage.models import Entry


class Command(BaseCommand):
    help = "Brings the usage ledger in line with the stored jobs and the time zone. Safe while gpudeck runs."

    def handle(self, *arguments: Any, **options: Any) -> None:
        ledger.record_all(Job.objects.all())
        ledger.follow_time_zone(math.inf)
        self.stdout.write(f"The ledger holds {Entry.objects.count():,} runs.")
