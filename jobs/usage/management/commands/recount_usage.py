from typing import Any

from django.core.management.base import BaseCommand

from jobs.usage import ledger
from jobs.usage.models import UsageRun


class Command(BaseCommand):
    help = "Adds up the usage ledger again. Safe while gpudeck runs, though reports wait for it."

    def handle(self, *arguments: Any, **options: Any) -> None:
        ledger.recount()
        self.stdout.write(f"The ledger holds {UsageRun.objects.count():,} runs.")
