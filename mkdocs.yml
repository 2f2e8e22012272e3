site_name: wcgibbs
site_description: Worst-case measures, Gibbs posteriors and generalization bounds in JAX
strict: true
use_directory_urls: false  # So that site/index.html opens from the disk.
watch: [wcgibbs]
hooks:
  - docs/hooks/mathematics.py
  - docs/hooks/repository_links.py
exclude_docs: |
  /hooks/
  __pycache__/
extra_css: [style.css]
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # The default fonts come from the network.
  features: [content.code.copy, navigation.footer, navigation.sections]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default }
    - { media: "(prefers-color-scheme: dark)", scheme: slate }

markdown_extensions:
  - tables
  - toc: { permalink: true }
  - pymdownx.arithmatex: { generic: true, tex_inline_wrap: ["", ""], tex_block_wrap: ["", ""] }
  - pymdownx.highlight
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: google
            docstring_options: { returns_multiple_items: false }
            docstring_section_style: list
            filters: public
            inherited_members: true
            line_length: 88
            members_order: [__all__, source]
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - Home: index.md
  - getting-started.md
  - Audit a model:
      - command-line.md
      - files.md
      - auditing.md
      - new-data.md
  - Say what may shift:
      - choosing-gamma.md
      - balls.md
      - continuous.md
  - Train and certify:
      - training.md
      - certificates.md
      - theory.md
  - recipes.md
  - Run at scale:
      - sweeps-and-devices.md
      - performance.md
      - numerics.md
      - limits.md
  - Reference:
      - Overview: api.md
      - reference/risks.md
      - reference/worst-case.md
      - reference/balls.md
      - reference/measures.md
      - reference/auditing.md
      - reference/metrics.md
      - reference/training.md
      - reference/gaps.md
      - reference/gibbs.md
      - reference/bounds.md
      - reference/plots.md
  - glossary.md
  - contributing.md
