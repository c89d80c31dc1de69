from jobs.usage.models.billing import Budget, Period, Price
from jobs.usage.models.ledger import SeenName, Total, UsageInterval, UsageRun
from jobs.usage.models.statements import ItemBatch, Statement, StatementLine

__all__ = ["Budget", "Period", "Price", "SeenName", "Total", "UsageInterval", "UsageRun"]
__all__ += ["ItemBatch", "Statement", "StatementLine"]
