"""The fast path: `docs/rewrite.md` explains it. No other folder depends on the form of a jaxpr."""
