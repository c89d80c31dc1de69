FAILED_PULL, RUNNING_PULL = "gpu-a/models/qwen-weights", "gpu-a/7/datasets/corpus"


def feeds(provider):
    return {feed.name: feed.status for feed in provider.feeds.all()}


def pick(item, *names):
    return tuple(item[name] for name in names)


def attempts(provider, native_id):
    return list(provider.jobs.get(native_id=native_id).attempts.order_by("pk").values_list("outcome", flat=True))
