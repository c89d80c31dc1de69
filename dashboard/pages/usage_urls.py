from django.urls import path

from dashboard.pages import usage

urlpatterns = [
    path("", usage.usage_page, name="usage"),
    path("usage.csv", usage.usage_file, name="usage_csv"),
]
