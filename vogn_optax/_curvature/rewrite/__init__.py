"""The fast path: `README.md` here explains it. No other folder depends on the form of a jaxpr."""
