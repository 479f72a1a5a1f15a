"""Schedules say when masks change. A decorated optimizer's updates drive them."""

from .base import Schedule
from .gradual import Gradual
from .rigl import RigL
from .srste import SRSTE
from .start import start_schedule
from .state import ScheduleState

__all__ = ["SRSTE", "Gradual", "RigL", "Schedule", "ScheduleState", "start_schedule"]
