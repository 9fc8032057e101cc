"""Many runs at once: sweeps and tuning."""
