"""Two node names that differ only after their first dot."""

FIRST, SECOND = "cn-hangzhou.i-aaa111", "cn-hangzhou.i-bbb222"


def use(api):
    return {gpu["node"]: gpu["util_pct"] for gpu in api.items("gpus")}
