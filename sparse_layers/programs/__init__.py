"""Static programs, live or saved: their weights, and the operators that use each weight."""
