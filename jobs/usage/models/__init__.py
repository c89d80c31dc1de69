from jobs.usage.models.billing import Budget, Period, Price
from jobs.usage.models.ledger import BILLED_PROCESS, Backlog, DemandTotal, SeenName, Total, UsageInterval, UsageRun
from jobs.usage.models.people import HubName
from jobs.usage.models.statements import ItemBatch, LineShare, Statement, StatementLine

__all__ = ["BILLED_PROCESS", "Budget", "Period", "Price", "SeenName", "Total", "UsageInterval", "UsageRun"]
__all__ += ["Backlog", "DemandTotal", "HubName", "ItemBatch", "LineShare", "Statement", "StatementLine"]
