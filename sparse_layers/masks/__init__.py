"""A Parameter's side of its mask."""

from .binding import Binding
from .global_group import GlobalGroup
from .loading import binding_of
from .schedule_entry import ScheduleEntry, ScheduleHooks, schedules_of

__all__ = ["Binding", "GlobalGroup", "ScheduleEntry", "ScheduleHooks", "binding_of", "schedules_of"]
