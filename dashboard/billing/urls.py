from django.urls import path

from dashboard.billing import budgets, prices

urlpatterns = [
    path("prices/", prices.price_list, name="prices"),
    path("prices/add/", prices.add_price, name="add_price"),
    path("prices/<int:pk>/withdraw/", prices.withdraw_price, name="withdraw_price"),
    path("budgets/", budgets.budget_list, name="budgets"),
    path("budgets/add/", budgets.edit_budget, name="add_budget"),
    path("budgets/<int:pk>/", budgets.edit_budget, name="edit_budget"),
    path("budgets/<int:pk>/remove/", budgets.remove_budget, name="remove_budget"),
]
