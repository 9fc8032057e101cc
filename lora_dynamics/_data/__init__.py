"""Reading arrays from files. Nothing here depends on the rest of the library."""
