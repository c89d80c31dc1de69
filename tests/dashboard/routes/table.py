"""Every route, with the lowest role that may use it."""

from datetime import UTC, datetime

from django.urls import URLResolver

ROLES = [None, "viewer", "researcher", "operator", "admin"]
ANYONE, SIGNED_IN, OWNER, OPERATOR, ADMIN, NOBODY = range(6)  # the position in ROLES of the lowest that may
THIS_MONTH = f"{datetime.now(UTC):%Y-%m}"
JOB_VERBS = ("stop", "stop_array", "extend", "shorten", "hold", "unhold", "rerun", "set_limit", "delete")

# The researcher owns {job}, and nobody owns {other_job}. A third word is an API body, or a dialog's target.
ROUTES = {
    "GET /healthz": ANYONE,
    "GET /accounts/login/": ANYONE,
    "GET /accounts/setup/wrong/": NOBODY,
    "POST /accounts/logout/": SIGNED_IN,
    "GET /accounts/": SIGNED_IN,
    "POST /accounts/": SIGNED_IN,
    "GET /accounts/password/": SIGNED_IN,
    "POST /accounts/tokens/{token}/revoke/": ADMIN,  # it is the admin's own token
    **{
        f"GET {path}": SIGNED_IN
        for path in ("/", "/jobs/", "/servers/", "/nodes/", "/quotas/", "/actions/", "/providers/")
    },
    **{f"GET {path}": SIGNED_IN for path in ("/find/", "/search/?q=a", "/api/v1/free")},
    **{f"GET {path}": SIGNED_IN for path in ("/queue/", "/api/v1/queue")},
    "GET /api/v1/jobs/preview?verb=stop&job=1": SIGNED_IN,
    "GET /jobs/{job}/": SIGNED_IN,
    **{f"GET /{name}s/{{{name}}}/menu/": SIGNED_IN for name in ("job", "node", "quota")},
    "GET /jobs/{job}/log/": OWNER,
    "GET /jobs/{other_job}/log/": OPERATOR,
    "GET /api/v1/jobs/{job}/log": OWNER,
    "GET /api/v1/jobs/{other_job}/log": OPERATOR,
    "GET /api/v1/jobs/{job}/metrics": SIGNED_IN,
    'POST /api/v1/jobs/{job}/metrics {{"step":2}}': OWNER,
    'POST /api/v1/jobs/{other_job}/metrics {{"step":2}}': OPERATOR,
    'POST /api/v1/jobs/metrics?native_id=1 {{"step":2}}': OWNER,
    'POST /api/v1/jobs/metrics?native_id=2 {{"step":2}}': OPERATOR,
    "POST /quotas/act/set_quota/ quota": OPERATOR,
    "POST /servers/act/start_server/ provider": OPERATOR,
    "POST /api/v1/providers/{provider}/start_server": OPERATOR,
    **{f"POST /api/v1/quotas/{{quota}}/{verb}": OPERATOR for verb in ("set_quota", "set_cycle")},
    "GET /nodes/{node}/": SIGNED_IN,
    "GET /actions/outcome/?id={action}": SIGNED_IN,
    "GET /jobs/act/stop/?id={job}": OWNER,
    "POST /jobs/act/stop/ job": OWNER,
    "POST /jobs/act/stop/ other_job": OPERATOR,
    "POST /nodes/act/drain/ node": OPERATOR,
    **{f"{method} /providers/{path}/": ADMIN for method in ("GET", "POST") for path in ("add", "{provider}")},
    "POST /providers/{provider}/pause/": ADMIN,
    **{f"{how} /providers/{{provider}}/{what}/": ADMIN for how in ("GET", "POST") for what in ("rename", "delete")},
    "POST /providers/{provider}/join/{provider}/": ADMIN,
    'POST /api/v1/providers/{provider}/rename {{"name":"new"}}': ADMIN,
    'POST /api/v1/providers/{provider}/delete {{"name":"hpc"}}': ADMIN,
    "GET /api/v1/providers/{provider}/deletion": ADMIN,
    "POST /faults/{fault}/clear/": OPERATOR,
    "POST /api/v1/faults/{fault}/clear": OPERATOR,
    "GET /api/v1/": NOBODY,
    "GET /api/v1/docs": SIGNED_IN,
    "GET /api/v1/openapi.json": SIGNED_IN,
    **{
        f"GET /api/v1/{path}": SIGNED_IN
        for path in ("providers", "jobs", "nodes", "gpus", "faults", "quotas", "actions", "audit")
    },
    "GET /api/v1/nodes/groups": SIGNED_IN,
    **dict.fromkeys(("GET /calendar/", "GET /api/v1/calendar"), SIGNED_IN),
    **{f"GET /api/v1/{name}s/{{{name}}}": SIGNED_IN for name in ("job", "node", "action")},
    **{f"POST /api/v1/jobs/{{job}}/{verb}": OWNER for verb in JOB_VERBS},
    **{f"POST /api/v1/jobs/{{other_job}}/{verb}": OPERATOR for verb in JOB_VERBS},
    **{f"POST /api/v1/nodes/{{node}}/{verb}": OPERATOR for verb in ("drain", "resume")},
    **{f"GET /admin/{path}": OPERATOR for path in ("", "login/", "password_change/", "password_change/done/")},
    **{f"GET /admin/{path}": OPERATOR for path in ("jsi18n/", "jobs/")},
    "POST /admin/logout/": OPERATOR,
    "GET /admin/autocomplete/": NOBODY,
    "GET /admin/r/1/1/": NOBODY,
    "GET /admin/anything-else/": NOBODY,
    "GET /admin/accounts/user/{user}/password/": ADMIN,
}
for model, see, add, change in [
    ("jobs/job/{job}", OPERATOR, NOBODY, NOBODY),
    ("fleet/node/{node}", OPERATOR, NOBODY, NOBODY),
    ("fleet/action/{action}", OPERATOR, NOBODY, NOBODY),
    ("accounts/user/{user}", ADMIN, ADMIN, ADMIN),
    ("accounts/apitoken/{token}", ADMIN, NOBODY, ADMIN),
]:
    listing = model.rpartition("/")[0]
    ROUTES |= {f"GET /admin/{listing}/": see, f"GET /admin/{listing}/add/": add, f"GET /admin/{model}/": OPERATOR}
    ROUTES |= {f"GET /admin/{model}/{page}/": see for page in ("change", "history")}
    ROUTES |= {f"POST /admin/{model}/change/": change, f"GET /admin/{model}/delete/": change}

# Alerts, requests and reclaim
ASK = '{{"minutes":600,"reason":"test"}}'
ROUTES |= {
    **{f"GET /alerts/{page}": SIGNED_IN for page in ("", "requests/", "notifications/")},
    **{f"POST /alerts/notifications/{what}": SIGNED_IN for what in ("", "choices/", "test/")},
    **{f"GET /api/v1/{path}": SIGNED_IN for path in ("alerts", "watches", "extension_requests", "reclaim_cases")},
    'POST /api/v1/watches {{"model":"a100","gpus":4}}': OWNER,
    "POST /alerts/watches/{watch}/remove/": ADMIN,  # it is the admin's own
    "POST /api/v1/watches/{watch}/remove": ADMIN,
    **dict.fromkeys(("GET /alerts/count/", "POST /alerts/looked/", "POST /alerts/seen/"), SIGNED_IN),
    **dict.fromkeys(("GET /api/v1/attention", "POST /api/v1/attention/seen"), SIGNED_IN),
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

# Maintenance and reservations
WINDOW = '{{"name":"new","nodes":["gpu01"],"ends_at":"{tomorrow}","maintenance":true}}'
ROUTES |= {
    **{f"GET /reservations/{page}": SIGNED_IN for page in ("", "{reservation}/")},
    **{f"GET /api/v1/reservations{part}": SIGNED_IN for part in ("", "/{reservation}")},
    **{f"GET /reservations/{page}/": OPERATOR for page in ("plan", "{reservation}/move", "{reservation}/cancel")},
    **{f"POST /reservations/{page}/": OPERATOR for page in ("plan", "{reservation}/move")},
    **{f"POST /api/v1/reservations{part} {WINDOW}": OPERATOR for part in ("", "/preview")},
    'POST /api/v1/reservations/{reservation}/preview {{"verb":"cancel"}}': OPERATOR,
    'POST /api/v1/reservations/{reservation}/move {{"ends_at":"{tomorrow}"}}': OPERATOR,
    "POST /api/v1/reservations/{reservation}/cancel": OPERATOR,
}

# Requests for GPUs. The researcher has made {gpu_request}.
ASKED = '{{"gpus":2,"starts_at":"{tomorrow}","ends_at":"{next_week}","reason":"paper"}}'
ROUTES |= {
    **dict.fromkeys(("GET /requests/gpus/", "GET /api/v1/reservation_requests"), SIGNED_IN),
    **{f"GET /requests/gpus/{page}/": OWNER for page in ("ask", "{gpu_request}")},
    "GET /requests/gpus/{gpu_request}/review/": OPERATOR,
    "GET /api/v1/reservation_requests/{gpu_request}": OWNER,
    f"POST /api/v1/reservation_requests {ASKED}": OWNER,
}
for what, least in (("preview", OPERATOR), ("approve", OPERATOR), ("decline", OPERATOR), ("withdraw", OWNER)):
    ROUTES[f"POST /api/v1/reservation_requests/{{gpu_request}}/{what} " + "{{}}"] = least
for what, least in (("review", OPERATOR), ("decline", OPERATOR), ("withdraw", OWNER)):
    ROUTES[f"POST /requests/gpus/{{gpu_request}}/{what}/"] = least

# GPU models
ROUTES |= {
    **dict.fromkeys(("GET /gpu-models/", "GET /gpu-models/map/", "POST /gpu-models/map/"), ADMIN),
    "GET /api/v1/gpu_models": ADMIN,
    'POST /api/v1/gpu_models {{"spelling":"big","name":"A100"}}': ADMIN,
    'POST /api/v1/gpu_models/remove {{"spelling":"small"}}': ADMIN,
}

# Capacity
ROUTES |= {
    **{f"GET /capacity/{path}": SIGNED_IN for path in ("", "capacity.csv", "energy.csv")},
    **{f"GET /api/v1/capacity{path}": SIGNED_IN for path in ("", ".csv", "/energy", "/energy.csv")},
    **{f"{how} /tariffs/": ADMIN for how in ("GET", "POST")},
    "POST /tariffs/{tariff}/withdraw/": ADMIN,
    "GET /api/v1/tariffs": SIGNED_IN,
    'POST /api/v1/tariffs {{"site":"hpc","pue":1.2}}': ADMIN,
    'POST /api/v1/tariffs/{tariff}/withdraw {{"correct_past":true}}': ADMIN,
}

# Demand
ROUTES |= {"GET /capacity/demand.csv": SIGNED_IN, "GET /api/v1/capacity/demand.csv": SIGNED_IN}
ROUTES |= {f"GET /api/v1/capacity/{name}": SIGNED_IN for name in ("waits", "memory", "free_while_waiting")}

# Causes and reliability
RULE = '{{"phrase":"another","kind":"network","whose":"site","evidence":"so"}}'
ROUTES |= {
    **{f"GET {path}": OWNER for path in ("/jobs/{job}/cause/", "/api/v1/jobs/{job}/cause")},
    **{f"GET {path}": OPERATOR for path in ("/jobs/{other_job}/cause/", "/api/v1/jobs/{other_job}/cause")},
    **{f"{how} /causes/{page}": ADMIN for how in ("GET", "POST") for page in ("", "add/", "{cause_rule}/")},
    "POST /causes/{cause_rule}/remove/": ADMIN,
    "GET /api/v1/cause_rules": ADMIN,
    f"POST /api/v1/cause_rules {RULE}": ADMIN,
    "POST /api/v1/cause_rules/{cause_rule}/remove": ADMIN,
    **{f"GET {path}": SIGNED_IN for path in ("/reliability/", "/reliability/reliability.csv", "/nodes/{node}/record/")},
    **{f"GET /api/v1/{path}": SIGNED_IN for path in ("reliability", "reliability.csv", "nodes/{node}/record")},
}

# Sweeps, and what needs attention. The researcher owns {sweep}, in which {task} has failed.
ROUTES |= {
    **{f"GET {path}": SIGNED_IN for path in ("/sweeps/{sweep}/", "/api/v1/sweeps", "/api/v1/sweeps/{sweep}")},
    "GET /sweeps/{sweep}/rerun/": OWNER,
    "POST /sweeps/{sweep}/rerun/": OWNER,
    "GET /api/v1/sweeps/{sweep}/rerun_preview": SIGNED_IN,
    "POST /api/v1/sweeps/{sweep}/rerun_failed {{}}": OWNER,
    'POST /api/v1/sweeps/{sweep}/rerun_tasks {{"jobs":[{task}]}}': OWNER,
}

# Settings
ROUTES |= dict.fromkeys(("GET /settings/", "GET /alerts/reclaim/policies/", "GET /api/v1/settings"), ADMIN)

# Monitoring
ROUTES |= {
    "GET /readyz": ANYONE,
    "GET /metrics": NOBODY,  # with a session; the tests of monitoring try tokens
}

# People
ROUTES |= {
    **{f"GET /accounts/people/{path}": ADMIN for path in ("", "add/", "{user}/")},
    **{f"POST /accounts/people/{path}": ADMIN for path in ("add/", "{user}/", "{user}/active/", "{user}/names/")},
    "POST /accounts/names/{link}/unlink/": ADMIN,
    **{f"GET {path}": SIGNED_IN for path in ("/people/", "/people/alice/", "/api/v1/people", "/api/v1/people/alice")},
    **{f"GET /accounts/people/{path}": ADMIN for path in ("import/", "unlinked.csv", "invitations/")},
    "GET /accounts/people/invitations/links.csv": ADMIN,
    **{f"POST /accounts/people/{path}/": ADMIN for path in ("import", "invitations/repeat")},
    **{f"POST /accounts/people/{{user}}/{verb}/": ADMIN for verb in ("invite", "uninvite")},
    **{f"GET /api/v1/accounts/{path}": ADMIN for path in ("unlinked", "unlinked.csv", "invitations")},
    **{f'POST /api/v1/accounts/{verb} {{{{"account":"bystander"}}}}': ADMIN for verb in ("invite", "uninvite")},
    'POST /api/v1/accounts/link {{"account":"bystander","provider":"hpc","name":"someone"}}': ADMIN,
    'POST /api/v1/accounts/import/preview {{"provider":"hpc"}}': ADMIN,
    'POST /api/v1/accounts/import {{"provider":"hpc","fingerprint":"old"}}': ADMIN,
    **dict.fromkeys(("GET /accounts/invitation/wrong/", "GET /alerts/keep/wrong/"), NOBODY),
    **{f"GET /accounts/sso/{path}": NOBODY for path in ("", "callback/")},  # unless it is set up
}

# Usage
ROUTES |= {f"GET {path}": SIGNED_IN for path in ("/usage/", "/usage/usage.csv", "/api/v1/usage", "/api/v1/usage.csv")}

# Prices and budgets
ROUTES |= {
    **{f"GET {path}": SIGNED_IN for path in ("/prices/", "/budgets/", "/api/v1/prices", "/api/v1/budgets")},
    **{
        f"{method} /{path}/": ADMIN
        for method in ("GET", "POST")
        for path in ("prices/add", "budgets/add", "budgets/{budget}")
    },
    "POST /prices/{price}/withdraw/": ADMIN,
    "POST /budgets/{budget}/remove/": ADMIN,
    'POST /api/v1/prices {{"model":"h100","per_hour":3,"currency":"EUR"}}': ADMIN,
    "POST /api/v1/prices/{price}/withdraw {{}}": ADMIN,
    'POST /api/v1/budgets {{"project":"speech","gpu_hours":5}}': ADMIN,
    'POST /api/v1/budgets/{budget} {{"gpu_hours":5}}': ADMIN,
    "POST /api/v1/budgets/{budget}/remove": ADMIN,
}

# Statements
for page in ("", "{month}/", "{month}/project/?project=zel", "{month}/lines.csv", "{month}/jobs.csv"):
    ROUTES[f"GET /statements/{page}".replace("{month}", THIS_MONTH)] = SIGNED_IN
ROUTES |= {f"GET /api/v1/statements/{THIS_MONTH}{part}": SIGNED_IN for part in ("", "/jobs", "/jobs.csv")}
ROUTES |= {f"{method} /statements/2024-03/close/": ADMIN for method in ("GET", "POST")}
ROUTES["POST /api/v1/statements/2024-03/close"] = ADMIN

# The announcement and help links
ROUTES |= {
    **dict.fromkeys(("GET /announcement/banner/", "GET /api/v1/announcement"), SIGNED_IN),
    "GET /announcement/": ADMIN,
    **{f"POST /announcement/{what}": ADMIN for what in ("", "remove/", "links/", "links/{help_link}/remove/")},
    **{f"POST /api/v1/{what}/remove": ADMIN for what in ("announcement", "help_links/{help_link}")},
    'POST /api/v1/announcement {{"text":"new"}}': ADMIN,
    'POST /api/v1/help_links {{"label":"new","url":"mailto:help@example.org"}}': ADMIN,
}

# Projects
ROUTES |= {
    **{f"GET {path}": SIGNED_IN for path in ("/projects/", "/projects/{project}/")},
    **{f"GET {path}": SIGNED_IN for path in ("/api/v1/projects", "/api/v1/projects/{project}")},
    **{f"{how} /project-settings/{page}": ADMIN for how in ("GET", "POST") for page in ("add/", "?project={project}")},
    **{f"POST /project-settings/{what}/?project={{project}}": ADMIN for what in ("join", "separate", "remove")},
    "GET /project-settings/accounts/": ADMIN,
    'POST /api/v1/projects {{"name":"new"}}': ADMIN,
    'POST /api/v1/projects/{project} {{"cost_centre":"7"}}': ADMIN,
    'POST /api/v1/project_settings/join {{"name":"faculty","into":"{project}"}}': ADMIN,
    'POST /api/v1/project_settings/separate {{"name":"old-name"}}': ADMIN,
    'POST /api/v1/project_settings/remove {{"name":"faculty"}}': ADMIN,
}

# What if
ROUTES |= {
    **{f"GET /capacity/replays/{page}": SIGNED_IN for page in ("", "{replay}/", "{replay}.csv", "{replay}/progress/")},
    **{f"GET /api/v1/capacity/replays{part}": SIGNED_IN for part in ("", "/{replay}", "/{replay}.csv")},
    **{f"POST /capacity/replays/{what}": OPERATOR for what in ("", "{replay}/cancel/")},
    'POST /api/v1/capacity/replays {{"add_gpus":8}}': OPERATOR,
    "POST /api/v1/capacity/replays/{replay}/cancel": OPERATOR,
}

# Digests
ROUTES |= {
    **dict.fromkeys(("GET /digest/", "POST /digest/choice/", "GET /api/v1/digest"), SIGNED_IN),
    'POST /api/v1/digest {{"subscribed":true}}': SIGNED_IN,
    **dict.fromkeys(("GET /digest/?person=admin", "GET /api/v1/digest?person=admin"), ADMIN),
    **{f"{method} /digest/stop/{{subscriber}}/{{signature}}/": ANYONE for method in ("GET", "POST")},
    "GET /digest/stop/{user}/wrong/": NOBODY,
}

# The demo
ROUTES["GET /outbox/"] = NOBODY  # outside the demo

# Walls
ROUTES |= {
    "GET /wall/{wall_secret}/": ANYONE,
    "GET /wall/": NOBODY,
    "GET /wall/wrong/": NOBODY,
    "GET /displays/": ADMIN,
    **{f"{method} /displays/{path}/": ADMIN for method in ("GET", "POST") for path in ("add", "{display}")},
    **{f"POST /displays/{{display}}/{change}/": ADMIN for change in ("link", "revoke", "delete")},
}


def all_routes(patterns, prefix=""):
    for entry in patterns:
        route = prefix + str(entry.pattern).removeprefix("^")
        yield from all_routes(entry.url_patterns, route) if isinstance(entry, URLResolver) else [route]
