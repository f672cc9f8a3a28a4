site_name: broadax
site_description: Broadcasting for JAX, done right.

theme:
  name: material
  font: false
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

nav:
  - Guide: index.md
  - Coming from NumPy, PyTorch or JAX: coming-from.md
  - Broadcasts that are never stored: fast.md
  - Gradients summed in float32: precise.md
  - Is my model affected?: measure.md
  - Catch accidental broadcasts: audit.md
  - Strided views: views.md
  - Devices and export: devices.md
  - Performance: performance.md
  - Limits: limits.md
  - Reference: reference.md
  - Contributing: contributing.md

validation:
  omitted_files: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            heading_level: 3
            members_order: source
            filters: ["!^_", "!^tree_"]
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            separate_signature: true
