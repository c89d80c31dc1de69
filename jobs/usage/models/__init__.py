from jobs.usage.models.billing import Budget, Period, Price
from jobs.usage.models.ledger import BILLED_PROCESS, Backlog, DemandTotal, SeenName, Total, UsageInterval, UsageRun
from jobs.usage.models.statements import ItemBatch, Statement, StatementLine

__all__ = ["BILLED_PROCESS", "Budget", "Period", "Price", "SeenName", "Total", "UsageInterval", "UsageRun"]
__all__ += ["Backlog", "DemandTotal", "ItemBatch", "Statement", "StatementLine"]
