"""How the student's rows are made from the trained ones."""
