"""Every stand-in server, by the kind of provider that it plays."""

import pkgutil
from importlib import import_module

from tests import standins
from tests.standins.base import StandIn

for module in pkgutil.iter_modules(standins.__path__):
    import_module(f"tests.standins.{module.name}")
STAND_INS = {stand_in.kind: stand_in for stand_in in StandIn.__subclasses__()}
