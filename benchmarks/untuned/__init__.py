"""One run of `auto_vogn` against searches, on tasks that played no part in choosing its rules."""
