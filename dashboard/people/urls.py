from django.urls import path

from dashboard.people import views

urlpatterns = [
    path("people/", views.owner_list, name="owners"),
    path("people/<path:key>/", views.person_page, name="person_page"),  # a key can be any text, so nothing else is here
]
