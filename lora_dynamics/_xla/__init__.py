"""How XLA compiles small programs for the CPU. Nothing here changes a result."""
