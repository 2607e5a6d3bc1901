"""The update and its states."""
