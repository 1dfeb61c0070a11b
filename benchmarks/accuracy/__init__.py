"""Predicts published training runs with the planner, and compares."""
