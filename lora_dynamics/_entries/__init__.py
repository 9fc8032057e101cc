"""What can happen to the student when a stage begins."""
