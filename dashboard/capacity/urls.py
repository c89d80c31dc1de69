from django.urls import path

from dashboard.capacity import views

urlpatterns = [
    path("capacity/", views.capacity_page, name="capacity"),
]
