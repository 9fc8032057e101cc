"""Reading arrays from files. Nothing here depends on the model."""
