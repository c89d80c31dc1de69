from django.urls import path

from dashboard.announcements import views

urlpatterns = [
    path("announcement/", views.edit_announcement, name="announcement"),
    path("announcement/banner/", views.banner, name="announcement_banner"),
    path("announcement/remove/", views.remove_announcement, name="remove_announcement"),
    path("announcement/links/", views.add_link, name="add_help_link"),
    path("announcement/links/<int:pk>/remove/", views.remove_link, name="remove_help_link"),
]
