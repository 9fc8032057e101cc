"""Files that outlive a program. Each carries a format version."""
