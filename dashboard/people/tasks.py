from celery import shared_task

from dashboard.people.models import AddressPattern


@shared_task
def link_later_owners() -> None:
    if AddressPattern.objects.filter(automatic=True).exists():  # a site without one loads none of the rest
        from dashboard.people.onboarding import applying

        applying.link_later_owners()
