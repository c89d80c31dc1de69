"""A hub's settings and its pod's names, for making its reports with the real adapter."""

import msgspec

CONFIG = {
    "url": "http://hub.invalid",
    "public_url": "",
    "gpu_option": "gpus",
    "profile_option": "profile",
    "profiles": "small=1:a100, other=1:h100",
}
POD = {"namespace": "hub", "pod_name": "jupyter-alice"}
ALIASES = ("hub/jupyter-alice", "jupyterhub:alice/")


def raw(value):
    return msgspec.Raw(msgspec.json.encode(value))
