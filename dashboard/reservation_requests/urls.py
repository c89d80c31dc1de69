from django.urls import path

from dashboard.reservation_requests import views

urlpatterns = [
    path("requests/gpus/", views.request_list, name="reservation_requests"),
    path("requests/gpus/ask/", views.ask, name="ask_for_gpus"),
    path("requests/gpus/<int:pk>/", views.request_page, name="reservation_request"),
    path("requests/gpus/<int:pk>/review/", views.review, name="review_gpu_request"),
    path("requests/gpus/<int:pk>/decline/", views.close, {"verb": "decline"}, name="decline_gpu_request"),
    path("requests/gpus/<int:pk>/withdraw/", views.close, {"verb": "withdraw"}, name="withdraw_gpu_request"),
]
