"""Django and Celery settings. docs/reference/configuration.md describes the variables."""

from hashlib import sha256
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from dashboard.runtime import environment as env

HOME = env.prepare_home()
_PACKAGE = Path(__file__).resolve().parent
ASSETS = _PACKAGE / "assets" if (_PACKAGE / "assets").is_dir() else _PACKAGE.parent  # in a wheel; in a checkout
# Its API browser's files are used by path: as an installed app, it would load pydantic into every worker.
_NINJA = Path(str(getattr(find_spec("ninja"), "origin", ""))).parent
_INTER = Path(str(getattr(find_spec("fontpkg_inter"), "origin", ""))).parent

DEBUG = False
SECRET_KEY = env.key("GPUDECK_SECRET_KEY") or env.key_from_file(HOME / "secret.key")
ENCRYPTION_KEY = env.key("GPUDECK_ENCRYPTION_KEY") or env.key_from_file(HOME / "encryption.key")
DEMO = (HOME / "demo").is_file()  # marks a home whose data is simulated
RETENTION_DAYS = env.whole_number("GPUDECK_RETENTION_DAYS", 730)
METRICS_RAW_HOURS = env.whole_number("GPUDECK_METRICS_RAW_HOURS", 48)
METRICS_5MIN_DAYS = env.whole_number("GPUDECK_METRICS_5MIN_DAYS", 30)
METRICS_HOURLY_DAYS = env.whole_number("GPUDECK_METRICS_HOURLY_DAYS", 400)
PRIVATE_JOBS = env.flag("GPUDECK_PRIVATE_JOBS")
TRUSTED_PROXIES = env.whole_number("GPUDECK_TRUSTED_PROXIES", 0, least=0)

PUBLIC_URL = env.public_url("GPUDECK_URL")
_public = urlsplit(PUBLIC_URL)
ALLOWED_HOSTS = ["localhost", "127.0.0.1", "[::1]", *env.host_names("GPUDECK_ALLOWED_HOSTS")]
if _public.hostname:
    ALLOWED_HOSTS.append(f"[{_public.hostname}]" if ":" in _public.hostname else _public.hostname)
    CSRF_TRUSTED_ORIGINS = [f"{_public.scheme}://{_public.netloc}"]
PATH_PREFIX = _public.path
FORCE_SCRIPT_NAME = PATH_PREFIX or None
SESSION_COOKIE_PATH = CSRF_COOKIE_PATH = PATH_PREFIX or "/"
if PATH_PREFIX:  # their cookie cannot be given a path, so the host's other sites would get it
    MESSAGE_STORAGE = "django.contrib.messages.storage.session.SessionStorage"
SESSION_COOKIE_SECURE = CSRF_COOKIE_SECURE = SECURE_SSL_REDIRECT = _public.scheme == "https"
SECURE_SSL_HOST = _public.netloc
SECURE_HSTS_SECONDS = 86_400 * env.whole_number("GPUDECK_HSTS_DAYS", 1, least=0)
# HSTS for subdomains, and its preloading, bind other sites. That is for the domain's owner to set, at the proxy.
SILENCED_SYSTEM_CHECKS = ["security.W005", "security.W021"]
# Cookies ignore the port, so the stock names would clash with any other Django site on this host.
SESSION_COOKIE_NAME = "gpudeck_session"

_mail = env.mail_server("GPUDECK_EMAIL_URL")
EMAIL_HOST, EMAIL_PORT = _mail.host, _mail.port  # no host: no e-mail is sent
EMAIL_HOST_USER, EMAIL_HOST_PASSWORD = _mail.user, _mail.password
EMAIL_USE_TLS, EMAIL_USE_SSL = _mail.scheme == "smtp+tls", _mail.scheme == "smtps"
EMAIL_TIMEOUT = 30
if DEMO:  # whatever the environment says, its mail stays in its home
    EMAIL_BACKEND, EMAIL_HOST = "dashboard.demo.outbox.Backend", "the demo's outbox"
_domain = _public.hostname if _public.hostname and ":" not in _public.hostname else "localhost"
DEFAULT_FROM_EMAIL = env.mail_address("GPUDECK_EMAIL_FROM", f"gpudeck@{_domain}")

INSTALLED_APPS = [
    "dashboard.apps.DashboardConfig",
    "dashboard.accounts",
    "dashboard.alerts",
    "dashboard.announcements",
    "dashboard.attention",
    "dashboard.digests",
    "dashboard.ops",
    "dashboard.people",
    "dashboard.reclaim",
    "dashboard.reservation_requests",
    "dashboard.reservations",
    "dashboard.wall",
    "fleet",
    "jobs",
    "jobs.capacity",
    "jobs.capacity.demand",
    "jobs.capacity.replay",
    "jobs.failures",
    "jobs.failures.suspects",
    "jobs.queue",
    "jobs.sweeps",
    "jobs.usage",
    "django.contrib.admin.apps.SimpleAdminConfig",
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.messages",
    "django.contrib.sessions",
    "django.contrib.staticfiles",
    "django_htmx",
    "allauth.account",
    "allauth.socialaccount",
]
MIDDLEWARE = [
    "django.middleware.security.SecurityMiddleware",
    "whitenoise.middleware.WhiteNoiseMiddleware",
    "dashboard.middleware.response_policy",
    "dashboard.ops.views.answer_liveness",
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.common.CommonMiddleware",
    "django_htmx.middleware.HtmxMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "dashboard.live.middleware.cheap_refreshes",
    "dashboard.accounts.permissions.SignInRequired",
    "dashboard.middleware.audit_author",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
    "django.middleware.clickjacking.XFrameOptionsMiddleware",
    "allauth.account.middleware.AccountMiddleware",
]
ROOT_URLCONF = "dashboard.urls"
PAGES_URLCONF = "dashboard.page_urls"  # for links that workers make
WSGI_APPLICATION = "dashboard.wsgi.application"
TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "DIRS": [ASSETS / "templates", _NINJA / "templates"],
        "APP_DIRS": True,
        "OPTIONS": {
            "builtins": [
                "dashboard.templatetags.display",
                "dashboard.templatetags.readings",
                "dashboard.templatetags.rows",
            ],
            "libraries": {"replays": "dashboard.capacity.replay.tags", "demand": "dashboard.capacity.demand.tags"},
            "context_processors": [
                "django.template.context_processors.request",
                "django.contrib.auth.context_processors.auth",
                "django.contrib.messages.context_processors.messages",
                "dashboard.middleware.demo_context",
            ],
        },
    }
]

DATABASES = {"default": env.database(HOME)}
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"

AUTH_USER_MODEL = "accounts.User"
AUTH_PASSWORD_VALIDATORS = [
    {"NAME": "django.contrib.auth.password_validation.MinimumLengthValidator"},
    {"NAME": "django.contrib.auth.password_validation.CommonPasswordValidator"},
]
CSRF_FAILURE_VIEW = "dashboard.middleware.form_expired"
LOGIN_URL = "login"
LOGIN_REDIRECT_URL = "overview"
LOGOUT_REDIRECT_URL = "login"

OIDC = env.oidc()
if OIDC:  # its provider has no tables, and loads an HTTP stack into every process
    INSTALLED_APPS.append("allauth.socialaccount.providers.openid_connect")
    SOCIALACCOUNT_PROVIDERS = OIDC.for_allauth()
    SOCIALACCOUNT_ADAPTER = "dashboard.accounts.sso.Adapter"
    ACCOUNT_DEFAULT_HTTP_PROTOCOL = _public.scheme or "http"

TIME_ZONE = env.time_zone("GPUDECK_TIME_ZONE")
USE_I18N = False

# Served straight from the packages, so that no collectstatic step is needed.
STATIC_URL = f"{PATH_PREFIX}/static/"
STATICFILES_DIRS = [ASSETS / "static", _NINJA / "static", ("fonts", _INTER / "files")]
STORAGES = {
    "default": {"BACKEND": "django.core.files.storage.FileSystemStorage"},
    "staticfiles": {"BACKEND": "dashboard.storage.VersionedStorage"},
}
WHITENOISE_USE_FINDERS = True
WHITENOISE_MAX_AGE = 86_400

REDIS_URL, CELERY_BROKER_USE_SSL = env.redis("REDIS_URL")
CELERY_BROKER_TRANSPORT_OPTIONS: dict[str, object]
if REDIS_URL:
    CELERY_BROKER_URL = REDIS_URL
    # A page that enqueues work must not hang on a broker that is away.
    CELERY_BROKER_TRANSPORT_OPTIONS = {"max_retries": 0, "socket_connect_timeout": 1, "socket_timeout": 5}
else:
    CELERY_BROKER_URL = "filesystem://localhost"
    CELERY_BROKER_TRANSPORT = "dashboard.runtime.broker:Transport"
    _folders = dict.fromkeys(("data_folder_in", "data_folder_out", "control_folder"), str(HOME / "broker"))
    CELERY_BROKER_TRANSPORT_OPTIONS = {**_folders, "polling_interval": 0.1}

# Each web process holds up to 12 connections, and PostgreSQL allows 100 unless it is told otherwise.
_scaled = REDIS_URL and "postgresql" in DATABASES["default"]["ENGINE"]
WEB_PROCESSES = env.whole_number("GPUDECK_WEB_PROCESSES", min(4, max(2, env.cores())) if _scaled else 1, most=64)

_in_memory = {"BACKEND": "django.core.cache.backends.locmem.LocMemCache", "OPTIONS": {"MAX_ENTRIES": 4000}}
CACHES: dict[str, dict[str, Any]] = {"default": _in_memory, "shared": _in_memory}
if REDIS_URL:
    _timeouts = {"socket_connect_timeout": 0.5, "socket_timeout": 0.5}
    CACHES["shared"] = {
        "BACKEND": "django.core.cache.backends.redis.RedisCache",
        "LOCATION": [REDIS_URL],
        # Neither another release, during an upgrade, nor another installation may take these for its own.
        "KEY_PREFIX": f"gpudeck:{version('gpudeck')}:{sha256(f'pages {SECRET_KEY}'.encode()).hexdigest()[:12]}",
        "OPTIONS": {"serializer": "dashboard.live.fragments.Serializer", **_timeouts, **CELERY_BROKER_USE_SSL},
    }

_json_logs = env.choice("GPUDECK_LOG_FORMAT", "text", "json") == "json"
LOGGING = {
    "version": 1,
    "disable_existing_loggers": False,
    "formatters": {"line": {"()": "dashboard.runtime.logging.LineFormatter", "as_json": _json_logs}},
    "handlers": {
        "stderr": {"class": "logging.StreamHandler", "formatter": "line"},
        "nowhere": {"class": "logging.NullHandler"},
    },
    "root": {"handlers": ["stderr"], "level": "WARNING"},
    "loggers": {
        "django": {"handlers": [], "level": "ERROR"},
        # Their warnings can quote a destination's address, which is a secret.
        "apprise": {"handlers": ["nowhere"], "propagate": False},
        "urllib3": {"handlers": ["nowhere"], "propagate": False},
        "fleet": {"level": "INFO"},
        "dashboard": {"level": "INFO"},
    },
}
