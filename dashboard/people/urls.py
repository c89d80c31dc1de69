from django.urls import include, path

from dashboard.people import invitation_views, views
from dashboard.people.onboarding import views as onboarding

_FOR_ADMINS = [
    path("import/", onboarding.onboard, name="onboard"),
    path("unlinked.csv", onboarding.unlinked_file, name="unlinked_csv"),
    path("invitations/", invitation_views.invitation_list, name="invitations"),
    path("invitations/links.csv", invitation_views.links_file, name="invitations_csv"),
    path("invitations/repeat/", invitation_views.repeat, name="repeat_invitations"),
    path("<int:pk>/invite/", invitation_views.invite, name="invite"),
    path("<int:pk>/uninvite/", invitation_views.withdraw, name="uninvite"),
]
urlpatterns = [
    path("people/", views.owner_list, name="owners"),
    path("people/<name:key>/", views.person_page, name="person_page"),  # a key can be any text, so nothing else is here
    path("accounts/people/", include(_FOR_ADMINS)),
    path("accounts/invitation/<str:secret>/", invitation_views.accept, name="accept_invitation"),
]
