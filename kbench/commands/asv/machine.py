"""`asv machine`, and any other place where asv asks which machine this is."""

from typing import Any

from asv.machine import Machine

from ...project import machines
from .. import environ


def load(*args: Any, **details: Any) -> Machine:
    return machines.load(environ.read(), *args, **details)
