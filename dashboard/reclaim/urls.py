from django.urls import include, path

from dashboard.reclaim import link_views, views

_PAGES = [
    path("", views.overview, name="reclaim"),
    path("policies/", views.policy_list, name="policies"),
    path("add/", views.edit_policy, name="add_policy"),
    path("<int:pk>/", views.edit_policy, name="edit_policy"),
    path("<int:pk>/remove/", views.remove_policy, name="remove_policy"),
    path("order/<int:pk>/confirm/", views.set_order, {"confirmed": True}, name="confirm_order"),
    path("order/<int:pk>/withdraw/", views.set_order, {"confirmed": False}, name="withdraw_order"),
]
urlpatterns = [
    path("alerts/reclaim/", include(_PAGES)),
    path("alerts/keep/<str:secret>/", link_views.keep, name="keep_by_link"),
    path("jobs/<int:pk>/keep/", views.keep, name="keep_job"),
    path("jobs/<int:pk>/exempt/", views.keep, {"for_good": True}, name="exempt_job"),
    path("jobs/<int:pk>/release/", views.release, name="release_job"),
]
