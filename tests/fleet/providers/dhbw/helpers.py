from jobs.models import Job

STUDIO = "studio (C02A)"


def stored(job_id):
    return Job.objects.get(native_id=job_id)
