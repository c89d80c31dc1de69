from jobs.usage.models.billing import Budget, Period, Price
from jobs.usage.models.ledger import SeenName, Total, UsageInterval, UsageRun

__all__ = ["Budget", "Period", "Price", "SeenName", "Total", "UsageInterval", "UsageRun"]
