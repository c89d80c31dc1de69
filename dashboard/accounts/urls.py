from django.contrib.auth.views import LogoutView
from django.urls import path

from dashboard.accounts import people, views
from dashboard.accounts.sso import views as sso
from dashboard.accounts.sso.config import PROVIDER_ID

urlpatterns = [
    path("", views.account, name="account"),
    path("login/", views.SignIn.as_view(), name="login"),
    path("logout/", LogoutView.as_view(), name="logout"),
    path("password/", views.ChangePassword.as_view(), name="password"),
    path("setup/<str:secret>/", views.setup, name="setup"),
    path("sso/", sso.begin, name="sso"),
    path("sso/callback/", sso.finish, {"provider_id": PROVIDER_ID}, name="openid_connect_callback"),  # allauth's name
    path("people/", people.listing, name="people"),
    path("people/add/", people.add, name="add_person"),
    path("people/<int:pk>/", people.edit, name="person"),
    path("people/<int:pk>/active/", people.set_active, name="set_person_active"),
    path("people/<int:pk>/names/", people.link_name, name="link_name"),
    path("names/<int:pk>/unlink/", people.unlink_name, name="unlink_name"),
    path("tokens/<int:pk>/revoke/", views.revoke_token, name="revoke_token"),
]
