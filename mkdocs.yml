site_name: torchrl_shapes
site_description: Action masks for TorchRL that work whatever the shapes in your batch
use_directory_urls: false # so that the built site also opens from disk
hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__/
not_in_nav: /source/*
watch: [README.md, CHANGELOG.md, notebooks, torchrl_shapes]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false # web fonts would need a network
  features: [content.code.copy, navigation.footer, navigation.sections]
extra_css: [site.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: google
            docstring_section_style: list
            docstring_options: { returns_multiple_items: false, returns_named_value: false }
            extensions: [docs/hooks.py]
            filters: ["!^_"]
            heading_level: 3
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false

# docs/hooks.py makes index.md, reference.md, changelog.md and notebooks/.
nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - Examples: examples.md
  - How to:
      - check.md
      - environments.md
      - recipes.md
      - decoding.md
      - tokens.md
      - own-losses.md
      - board-games.md
      - sequences.md
      - trainers.md
      - gpu.md
      - processes.md
      - deploy.md
      - from-sb3-contrib.md
  - Reference:
      - errors.md
      - api.md
      - reference.md
      - contract.md
      - losses.md
      - differences.md
      - Versions: versions.md
      - performance.md
      - architecture.md
      - changelog.md
  - Notebooks:
      - Overview: notebooks/index.md
      - Masked PPO: notebooks/01_masked_ppo.md
      - Tic-tac-toe and multi-discrete actions: notebooks/02_board_game_and_multi_discrete.md
      - Recurrent PPO: notebooks/03_recurrent_ppo.md
      - V-trace: notebooks/04_vtrace.md
      - Two faults that check finds: notebooks/05_check.md
      - Learning from search: notebooks/06_learning_from_search.md
      - Structured actions: notebooks/07_structured_actions.md
      - GRPO under a grammar: notebooks/08_grammar.md
