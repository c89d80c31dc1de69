from django.contrib.auth.views import LogoutView
from django.urls import path

from dashboard.accounts import views

urlpatterns = [
    path("", views.account, name="account"),
    path("login/", views.SignIn.as_view(), name="login"),
    path("logout/", LogoutView.as_view(), name="logout"),
    path("password/", views.ChangePassword.as_view(), name="password"),
    path("setup/<str:secret>/", views.setup, name="setup"),
    path("tokens/<int:pk>/revoke/", views.revoke_token, name="revoke_token"),
]
