import sys

# httpx imports its own command line if it can, and with it rich and click: up to a quarter of our start-up.
sys.modules.setdefault("httpx._main", None)  # type: ignore[arg-type]
