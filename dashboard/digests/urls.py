from django.urls import path

from dashboard.digests import views

urlpatterns = [
    path("digest/", views.preview, name="digest"),
    path("digest/choice/", views.choose, name="choose_digest"),
    path("digest/stop/<int:pk>/<slug:signature>/", views.stop, name="stop_digest"),
]
