"""Adapters that let other libraries run on this engine."""
