from django.urls import path

from dashboard.capacity import tariffs, views

urlpatterns = [
    path("capacity/", views.capacity_page, name="capacity"),
    path("capacity/capacity.csv", views.capacity_file, name="capacity_csv"),
    path("capacity/energy.csv", views.energy_file, name="energy_csv"),
    path("tariffs/", tariffs.tariff_page, name="tariffs"),
    path("tariffs/<int:pk>/withdraw/", tariffs.withdraw, name="withdraw_tariff"),
]
