from django.contrib import admin
from django.contrib.auth.decorators import login_not_required
from django.http import HttpRequest, HttpResponse
from django.urls import include, path

from dashboard.accounts.views import admin_sign_in
from dashboard.api.root import api

admin.autodiscover()
admin.site.site_header = admin.site.site_title = "gpudeck"
admin.site.index_title = "Administration"


@login_not_required
def healthz(request: HttpRequest) -> HttpResponse:
    return HttpResponse("ok\n", content_type="text/plain")


urlpatterns = [
    path("", include("dashboard.pages.urls")),
    path("", include("dashboard.alerts.urls")),
    path("", include("dashboard.wall.urls")),
    path("usage/", include("dashboard.pages.usage_urls")),
    path("accounts/", include("dashboard.accounts.urls")),
    path("admin/login/", admin_sign_in),
    path("admin/", admin.site.urls),
    path("api/v1/", api.urls),
    path("healthz", healthz, name="healthz"),
]
