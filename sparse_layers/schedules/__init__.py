"""Schedules say when masks change. A decorated optimizer's updates drive them."""

from .base import Schedule
from .course import Course
from .enrolling import enrol
from .gradual import Gradual
from .rigl import RigL
from .srste import SRSTE

__all__ = ["SRSTE", "Course", "Gradual", "RigL", "Schedule", "enrol"]
