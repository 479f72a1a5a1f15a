"""Schedules say when masks change. A decorated optimizer's updates drive them."""

from .base import Schedule
from .gradual import Gradual
from .rigl import RigL
from .srste import SRSTE
from .start import enrol
from .state import Course

__all__ = ["SRSTE", "Course", "Gradual", "RigL", "Schedule", "enrol"]
