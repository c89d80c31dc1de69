from django.utils import timezone

from dashboard.alerts.models import Alert, Destination, ExtensionRequest, Policy, Watch
from tests.dashboard.views.routes import ADMIN, OPERATOR, OWNER, SIGNED_IN

ASK = '{{"minutes":600,"reason":"test"}}'
ROUTES = {
    **{f"GET /alerts/{page}": SIGNED_IN for page in ("", "requests/", "notifications/")},
    **{f"POST /alerts/notifications/{what}": SIGNED_IN for what in ("", "choices/", "test/")},
    **{f"GET /api/v1/{path}": SIGNED_IN for path in ("alerts", "watches", "extension_requests", "reclaim_cases")},
    'POST /api/v1/watches {{"model":"a100","gpus":4}}': OWNER,
    "POST /alerts/watches/{watch}/remove/": ADMIN,  # it is the admin's own
    "POST /api/v1/watches/{watch}/remove": ADMIN,
    "GET /alerts/reclaim/": OPERATOR,
    "GET /alerts/destinations/": ADMIN,
    "POST /jobs/{job}/exempt/": OPERATOR,
    'POST /api/v1/jobs/{job}/keep {{"for_good":true}}': OPERATOR,
    "POST /jobs/{job}/release/": OPERATOR,
    "POST /api/v1/jobs/{job}/release": OPERATOR,
}
for page in ("rules", "destinations/add", "destinations/{destination}", "reclaim/add", "reclaim/{policy}"):
    ROUTES |= {f"{method} /alerts/{page}/": ADMIN for method in ("GET", "POST")}
for what in ("destinations/{destination}/test", "destinations/{destination}/remove", "reclaim/{policy}/remove"):
    ROUTES[f"POST /alerts/{what}/"] = ADMIN
for what in ("confirm", "withdraw"):
    ROUTES[f"POST /alerts/reclaim/order/{{provider}}/{what}/"] = ADMIN
for alert, least in (("{job_alert}", OWNER), ("{other_job_alert}", OPERATOR), ("{fleet_alert}", OPERATOR)):
    ROUTES |= {f"POST /alerts/{alert}/{what}": least for what in ("acknowledge/", "silence/?minutes=60")}
    ROUTES[f"POST /api/v1/alerts/{alert}/acknowledge"] = least
    ROUTES[f"POST /api/v1/alerts/{alert}/silence " + '{{"minutes":60}}'] = least
for job, least in (("{job}", OWNER), ("{other_job}", OPERATOR)):
    ROUTES |= {f"GET /jobs/{job}/ask/": least, f"POST /jobs/{job}/ask/": least, f"POST /jobs/{job}/keep/": least}
    ROUTES[f"POST /api/v1/jobs/{job}/request_extension {ASK}"] = least
    ROUTES[f"POST /api/v1/jobs/{job}/keep " + "{{}}"] = least
for what, least in (("approve", OPERATOR), ("decline", OPERATOR), ("withdraw", OWNER)):
    ROUTES[f"POST /alerts/requests/{{request}}/{what}/"] = least
    ROUTES[f"POST /api/v1/extension_requests/{{request}}/{what} " + "{{}}"] = least


def prepare(ids, person):
    now = timezone.now()
    for name in ("job", "other_job", "fleet"):
        alert = Alert.objects.create(
            kind="idle", key=name, severity="warning", job_id=ids.get(name), seen_at=now, raised_at=now
        )
        ids[f"{name}_alert"] = alert.pk
    asked = {"job_id": ids["job"], "user": person("researcher", "alice"), "minutes": 5}
    ids["request"] = ExtensionRequest.objects.create(**asked).pk
    ids["watch"] = Watch.objects.create(user=person("admin"), model="a100", gpus=1, expires_at=now).pk
    ids["destination"] = Destination.objects.create(name="chat").pk
    ids["policy"] = Policy.objects.create(provider_id=ids["provider"]).pk
