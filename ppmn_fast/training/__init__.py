"""Recipes, and runs that survive a kill."""
