"""Running a layer or an exported model, comparing outputs, and timing."""
