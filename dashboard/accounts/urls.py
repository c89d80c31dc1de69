from django.contrib.auth.views import LogoutView
from django.urls import path

from dashboard.accounts import views
from dashboard.runtime.environment import SSO_PROVIDER_ID

urlpatterns = [
    path("", views.account, name="account"),
    path("login/", views.SignIn.as_view(), name="login"),
    path("logout/", LogoutView.as_view(), name="logout"),
    path("password/", views.ChangePassword.as_view(), name="password"),
    path("setup/<str:secret>/", views.setup, name="setup"),
    path("sso/", views.sso_login, name="sso"),
    # allauth looks this one up by its name.
    path("sso/callback/", views.sso_callback, {"provider_id": SSO_PROVIDER_ID}, name="openid_connect_callback"),
    path("people/", views.person_list, name="people"),
    path("people/add/", views.add_person, name="add_person"),
    path("people/<int:pk>/", views.edit_person, name="person"),
    path("people/<int:pk>/active/", views.set_active, name="set_person_active"),
    path("people/<int:pk>/names/", views.link_name, name="link_name"),
    path("names/<int:pk>/unlink/", views.unlink_name, name="unlink_name"),
    path("tokens/<int:pk>/revoke/", views.revoke_token, name="revoke_token"),
]
