from jobs.models import Job


def pk(name):
    return Job.objects.get(native_id=name).pk


def paths(nosana):
    return [request.path for request in nosana.requests]
