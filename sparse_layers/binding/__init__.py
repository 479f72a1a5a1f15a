"""A Parameter's side of its mask."""

from .enrolment import Driven, Enrolment, courses_of
from .holding import Binding
from .loading import binding_of
from .pool import Pool

__all__ = ["Binding", "Driven", "Enrolment", "Pool", "binding_of", "courses_of"]
