"""One protocol for a model of any framework, and what the adapters share."""
