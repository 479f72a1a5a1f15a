"""What a model is for, and what it means to lose an answer in that task's own unit."""
