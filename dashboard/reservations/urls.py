from django.urls import path

from dashboard.reservations import views

urlpatterns = [
    path("reservations/", views.reservation_list, name="reservations"),
    path("reservations/plan/", views.plan, name="plan_reservation"),
    path("reservations/<int:pk>/", views.reservation_page, name="reservation"),
    path("reservations/<int:pk>/move/", views.move, name="move_reservation"),
    path("reservations/<int:pk>/cancel/", views.cancel, name="cancel_reservation"),
]
