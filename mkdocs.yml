site_name: broadax
site_description: Broadcasting for JAX, done right.

theme:
  name: material
  font: false
  features: [navigation.sections]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

nav:
  - Start here: index.md
  - How to:
      - Keep a large array out of memory: fast.md
      - Train a language model on a mesh: language-models.md
      - Attend with masks: attention.md
      - Sum over pairs and kernels: pairs.md
      - Catch accidental broadcasts: audit.md
      - Check 16-bit gradients: measure.md
      - Accumulate gradients in float32: precise.md
      - Broadcast and sum in your own code: arrays.md
      - Take windows and strided views: views.md
      - Run on GPUs, TPUs and meshes: devices.md
  - Background:
      - Every broadcast has its sum: idea.md
      - How fast tiles: tiling.md
      - Performance: performance.md
      - Limits: limits.md
      - Compared with other tools: alternatives.md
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
