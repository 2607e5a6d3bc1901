site_name: vogn_optax
site_description: Bayesian neural networks in JAX
theme:
  name: readthedocs
nav:
  - index.md
  - quickstart.md
  - method.md
  - untuned.md
  - tuning.md
  - optax.md
  - frameworks.md
  - pretrained.md
  - large-models.md
  - prediction.md
  - laplace.md
  - devices.md
  - checkpoints.md
  - continual.md
  - command.md
  - results.md
  - speed.md
  - rewrite.md
  - limits.md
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
