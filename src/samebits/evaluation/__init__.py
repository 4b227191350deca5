"""Figures of merit for a model. Each drives the one engine loop, and adds exactly."""
