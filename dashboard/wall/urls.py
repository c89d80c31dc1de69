from django.urls import path

from dashboard.wall import views

urlpatterns = [
    # All of /wall/, so that a mistyped link is never redirected or sent on to the sign-in page.
    path("wall/", views.wall, {"secret": ""}),
    path("wall/<path:secret>", views.wall, name="wall"),
    path("displays/", views.display_list, name="displays"),
    path("displays/add/", views.edit_display, name="add_display"),
    path("displays/<int:pk>/", views.edit_display, name="edit_display"),
    path("displays/<int:pk>/<slug:change>/", views.change_display, name="change_display"),
]
