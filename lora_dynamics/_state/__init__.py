"""Order parameters, teachers and the random start."""
