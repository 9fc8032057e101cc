"""Users' functions, known by what they compute and not by which objects they are."""
