from django.urls import include, path

from dashboard.alerts.pages import alerts, destinations, notifications, reclaim, requests, rules

_PAGES = [
    path("", alerts.alert_list, name="alerts"),
    path("<int:pk>/acknowledge/", alerts.acknowledge, name="acknowledge_alert"),
    path("<int:pk>/silence/", alerts.silence, name="silence_alert"),
    path("requests/", requests.request_list, name="extension_requests"),
    path("requests/<int:pk>/approve/", requests.approve, name="approve_request"),
    path("requests/<int:pk>/decline/", requests.decline, name="decline_request"),
    path("requests/<int:pk>/withdraw/", requests.withdraw, name="withdraw_request"),
    path("notifications/", notifications.notifications, name="notifications"),
    path("notifications/choices/", notifications.choose, name="choose_notifications"),
    path("notifications/test/", notifications.send_test, name="test_notifications"),
    path("watches/<int:pk>/remove/", notifications.remove_watch, name="remove_watch"),
    path("rules/", rules.rules, name="alert_rules"),
    path("destinations/", destinations.destination_list, name="destinations"),
    path("destinations/add/", destinations.edit, name="add_destination"),
    path("destinations/<int:pk>/", destinations.edit, name="edit_destination"),
    path("destinations/<int:pk>/test/", destinations.send_test, name="test_destination"),
    path("destinations/<int:pk>/remove/", destinations.remove, name="remove_destination"),
    path("reclaim/", reclaim.reclaim, name="reclaim"),
    path("reclaim/add/", reclaim.edit_policy, name="add_policy"),
    path("reclaim/<int:pk>/", reclaim.edit_policy, name="edit_policy"),
    path("reclaim/<int:pk>/remove/", reclaim.remove_policy, name="remove_policy"),
    path("reclaim/order/<int:pk>/confirm/", reclaim.set_order, {"confirmed": True}, name="confirm_order"),
    path("reclaim/order/<int:pk>/withdraw/", reclaim.set_order, {"confirmed": False}, name="withdraw_order"),
]
urlpatterns = [
    path("alerts/", include(_PAGES)),
    path("jobs/<int:pk>/ask/", requests.ask, name="ask_for_time"),
    path("jobs/<int:pk>/keep/", reclaim.keep, name="keep_job"),
    path("jobs/<int:pk>/exempt/", reclaim.keep, {"for_good": True}, name="exempt_job"),
    path("jobs/<int:pk>/release/", reclaim.release, name="release_job"),
]
