from typing import TYPE_CHECKING

from django.apps import AppConfig

if TYPE_CHECKING:
    from dashboard.alerts.models import Delivery


class PeopleConfig(AppConfig):
    name = "dashboard.people"

    def ready(self) -> None:
        from dashboard.alerts.secret_links import register_secret_link
        from dashboard.people.models import INVITATION_TOPIC

        register_secret_link(INVITATION_TOPIC, _link_in_mail)


def _link_in_mail(delivery: "Delivery") -> str:
    """It imports late, or every command would load the sending of mail."""
    from dashboard.people.invitations import link_in_mail

    return link_in_mail(delivery)
