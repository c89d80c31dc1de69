from django.urls import path

from dashboard.pages import audit, confirm, faults, jobs, logs, nodes, overview, providers, quotas, servers

urlpatterns = [
    path("", overview.overview, name="overview"),
    path("jobs/", jobs.job_list, name="jobs"),
    path("jobs/<int:pk>/", jobs.job_page, name="job"),
    path("jobs/act/<slug:verb_name>/", confirm.confirm, {"target_type": "job"}, name="job_act"),
    path("jobs/<int:pk>/log/", logs.job_log, name="job_log"),
    path("servers/", servers.server_list, name="servers"),
    path("servers/act/<slug:verb_name>/", confirm.confirm, {"target_type": "provider"}, name="provider_act"),
    path("quotas/", quotas.quota_list, name="quotas"),
    path("quotas/act/<slug:verb_name>/", confirm.confirm, {"target_type": "quota"}, name="quota_act"),
    path("nodes/", nodes.node_list, name="nodes"),
    path("nodes/<int:pk>/", nodes.node_page, name="node"),
    path("nodes/act/<slug:verb_name>/", confirm.confirm, {"target_type": "node"}, name="node_act"),
    path("faults/<int:pk>/clear/", faults.clear, name="clear_fault"),
    path("actions/", audit.action_list, name="actions"),
    path("actions/outcome/", audit.outcome, name="outcome"),
    path("providers/", providers.provider_list, name="providers"),
    path("providers/add/", providers.add_provider, name="add_provider"),
    path("providers/<int:pk>/", providers.edit_provider, name="edit_provider"),
    path("providers/<int:pk>/<slug:change>/", providers.change_provider, name="change_provider"),
]
