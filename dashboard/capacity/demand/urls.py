from django.urls import path

from dashboard.capacity.demand import files

urlpatterns = [
    path("capacity/demand.csv", files.demand_file, name="demand_csv"),
]
