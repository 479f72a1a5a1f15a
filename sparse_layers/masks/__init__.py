"""A Parameter's side of its mask."""

from .binding import Binding
from .global_group import Pool
from .loading import binding_of
from .schedule_entry import Driven, Enrolment, courses_of

__all__ = ["Binding", "Driven", "Enrolment", "Pool", "binding_of", "courses_of"]
