"""The `lora-dynamics` command."""
