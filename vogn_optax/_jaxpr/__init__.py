"""All that reads a jaxpr, or leans on a version of JAX."""
