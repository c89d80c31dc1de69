from jobs.usage.models.billing import Budget, Period, Price
from jobs.usage.models.ledger import Checkpoint, Entry, Resize, Total
from jobs.usage.models.statements import ItemBatch, Statement, StatementLine

__all__ = ["Budget", "Checkpoint", "Entry", "Period", "Price", "Resize", "Total"]
__all__ += ["ItemBatch", "Statement", "StatementLine"]
