"""The papers' figures, computed and drawn through the public API."""
