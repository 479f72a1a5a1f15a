"""The report on a model's weights."""

from .examining import Acceleration, KernelChoice, report
from .results import LayerReport, Report

__all__ = ["Acceleration", "KernelChoice", "LayerReport", "Report", "report"]
