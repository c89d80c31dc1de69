from django.urls import path

from dashboard.capacity.replay import views

urlpatterns = [
    path("capacity/replays/", views.replay_list, name="replays"),
    path("capacity/replays/<int:pk>/", views.replay_page, name="replay"),
    path("capacity/replays/<int:pk>.csv", views.replay_file, name="replay_csv"),
    path("capacity/replays/<int:pk>/progress/", views.replay_progress, name="replay_progress"),
    path("capacity/replays/<int:pk>/cancel/", views.cancel_replay, name="cancel_replay"),
]
