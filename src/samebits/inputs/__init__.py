"""Prompts: from what users write to what the engine reads."""
