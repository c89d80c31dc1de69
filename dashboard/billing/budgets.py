"""The list of all budgets, and the page that adds or changes one."""

from django.contrib import messages
from django.http import HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.views.decorators.http import require_POST, require_safe

from dashboard.accounts.permissions import SignedInRequest, require_admin
from dashboard.billing import changes
from dashboard.billing.forms import BudgetForm
from dashboard.editing import atomic_post, report_kept
from dashboard.pagination import flag, page_of_list, parameters
from dashboard.views.quotas import budget_rows
from fleet.projects import project_tree
from jobs.usage.budgets import filter_budgets
from jobs.usage.models import Budget

PAGE_SIZE = 50
PHASES = ("running", "not begun", "ended")


@require_safe
def budget_list(request: SignedInRequest) -> HttpResponse:
    q, mine = parameters(request, "q")["q"], flag(request, "mine")
    rows = budget_rows(filter_budgets(request.user.as_actor(), q=q, mine=mine, running=False))
    rows.sort(key=lambda row: PHASES.index(row.item.phase))
    page = page_of_list(request, rows, PAGE_SIZE)
    idle = {row.item.budget.project for row in rows if not row.item.used} - {""}
    tree = project_tree()
    unseen = {name for name in idle if not tree.get(name)}
    phases = {phase: [row for row in page.rows if row.item.phase == phase] for phase in PHASES}
    context = {"phases": phases, "page": page, "any": bool(rows), "q": q, "mine": mine, "unseen": unseen}
    return render(request, "billing/budgets.html", context)


@atomic_post
def edit_budget(request: SignedInRequest, pk: int | None = None) -> HttpResponse:
    require_admin(request)
    budget = Budget() if pk is None else get_object_or_404(Budget, pk=pk)
    form = BudgetForm(budget, request.POST if request.method == "POST" else None)

    def confirmed() -> bool:
        return not form.notices or request.POST.get("confirmed") == form.cleaned_data["project"]

    if form.is_bound and changes.save_budget(form, confirmed):
        messages.success(request, f"Saved {budget}.")
        report_kept(request, form.kept)
        return redirect("budgets")
    return render(request, "billing/budget_form.html", {"form": form, "budget": budget})


@require_POST
def remove_budget(request: SignedInRequest, pk: int) -> HttpResponse:
    require_admin(request)
    budget = get_object_or_404(Budget, pk=pk)
    changes.remove_budget(budget)
    messages.success(request, f"Removed {budget}, of {budget.limit:,.2f} {budget.unit}.")
    return redirect("budgets")
