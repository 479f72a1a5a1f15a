"""Schedules say when masks change. A decorated optimizer's updates drive them."""

from .base import Schedule
from .gradual import Gradual
from .rigl import RigL
from .runner import ScheduleRunner
from .srste import SRSTE
from .start import start_schedule

__all__ = ["SRSTE", "Gradual", "RigL", "Schedule", "ScheduleRunner", "start_schedule"]
