from django.urls import path

from dashboard.projects import settings_views, views

urlpatterns = [
    path("projects/", views.project_list, name="projects"),
    path("projects/<name:name>/", views.project_page, name="project"),
    path("project-settings/", settings_views.edit_project, name="edit_project"),
    path("project-settings/add/", settings_views.add_project, name="add_project"),
    path("project-settings/join/", settings_views.join_projects, name="join_projects"),
    path("project-settings/separate/", settings_views.separate_project, name="separate_project"),
    path("project-settings/remove/", settings_views.remove_project, name="remove_project"),
    path("project-settings/accounts/", settings_views.account_choices, name="lead_choices"),
]
