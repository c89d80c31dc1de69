from jobs.models import Job


def states():
    return dict(Job.objects.order_by("pk").values_list("native_id", "state"))
