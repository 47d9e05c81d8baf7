"""Day-to-day utilities, which may use any domain."""
