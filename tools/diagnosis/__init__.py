"""The checks of tools/doctor.py and tools/verify.py."""
