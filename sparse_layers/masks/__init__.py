"""Computing masks, and keeping them applied during training, loading and copying, on all ranks."""

from .binding import Binding, schedules_of
from .global_group import GlobalGroup
from .loading import binding_of
from .schedule_entry import ScheduleEntry, ScheduleHooks

__all__ = ["Binding", "GlobalGroup", "ScheduleEntry", "ScheduleHooks", "binding_of", "schedules_of"]
