"""The one generation loop: schedule, run, record."""
