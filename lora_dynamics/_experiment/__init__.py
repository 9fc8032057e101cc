"""What is run: stages, what happens between them, and ready protocols."""
