site_name: vogn_optax
site_description: Bayesian neural networks in JAX
theme:
  name: readthedocs
nav:
  - index.md
  - Guides: [tables.md, fit.md, tracking.md, training.md, models.md, prediction.md, influence.md, continual.md, runs.md, command.md]
  - Explanation: [method.md, rewrite.md]
  - Evidence: [results.md, results-fit.md, speed.md]
  - api.md
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            show_bases: false
            heading_level: 3
            docstring_options:
              warn_missing_types: false
              returns_multiple_items: false
