from jobs.usage.models.billing import Budget, Period, Price
from jobs.usage.models.ledger import Checkpoint, Entry, Resize, Total

__all__ = ["Budget", "Checkpoint", "Entry", "Period", "Price", "Resize", "Total"]
