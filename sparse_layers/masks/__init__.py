"""Computing a mask, and holding it through forward, backward, loads, copies and ranks."""

from .binding import Binding, schedules_of
from .global_group import GlobalGroup
from .loading import binding_of
from .schedule_entry import ScheduleEntry, ScheduleHooks

__all__ = ["Binding", "GlobalGroup", "ScheduleEntry", "ScheduleHooks", "binding_of", "schedules_of"]
