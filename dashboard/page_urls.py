"""The pages. They are apart from the API, so that a worker can make links without loading its libraries (18 MB)."""

from django.urls import include, path

from dashboard.provider_deletion import delete_page
from dashboard.views import actions, audit, finder, jobs, nodes, overview, providers, quotas, search, servers, usage

urlpatterns = [
    path("", overview.overview, name="overview"),
    path("find/", finder.find_gpus, name="find"),
    path("search/", search.search, name="search"),
    path("jobs/", jobs.job_list, name="jobs"),
    path("jobs/<int:pk>/", jobs.job_page, name="job"),
    path("jobs/act/<slug:verb_name>/", actions.confirm, {"target_type": "job"}, name="job_act"),
    path("jobs/<int:pk>/log/", jobs.job_log, name="job_log"),
    path("servers/", servers.server_list, name="servers"),
    path("servers/act/<slug:verb_name>/", actions.confirm, {"target_type": "provider"}, name="provider_act"),
    path("quotas/", quotas.quota_list, name="quotas"),
    path("quotas/act/<slug:verb_name>/", actions.confirm, {"target_type": "quota"}, name="quota_act"),
    path("nodes/", nodes.node_list, name="nodes"),
    path("nodes/<int:pk>/", nodes.node_page, name="node"),
    path("nodes/act/<slug:verb_name>/", actions.confirm, {"target_type": "node"}, name="node_act"),
    path("faults/<int:pk>/clear/", nodes.clear, name="clear_fault"),
    path("actions/", audit.action_list, name="actions"),
    path("actions/outcome/", audit.outcome, name="outcome"),
    path("providers/", providers.provider_list, name="providers"),
    path("providers/add/", providers.add_provider, name="add_provider"),
    path("providers/<int:pk>/", providers.edit_provider, name="edit_provider"),
    path("providers/<int:pk>/rename/", providers.rename_provider, name="rename_provider"),
    path("providers/<int:pk>/delete/", delete_page, name="delete_provider"),
    path("providers/<int:pk>/join/<int:other>/", providers.join_provider, name="join_provider"),
    path("providers/<int:pk>/<slug:change>/", providers.change_provider, name="change_provider"),
    path("usage/", usage.usage_page, name="usage"),
    path("usage/usage.csv", usage.usage_file, name="usage_csv"),
    path("", include("dashboard.alerts.urls")),
    path("", include("dashboard.reclaim.urls")),
    path("", include("dashboard.wall.urls")),
    path("accounts/", include("dashboard.accounts.urls")),
]
