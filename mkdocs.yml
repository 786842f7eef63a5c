site_name: parmod
strict: true
use_directory_urls: false  # so that the site also opens from a disk
exclude_docs: |
  *.py
  __pycache__/

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # or readers' browsers would fetch one
  features: [content.code.copy, navigation.sections]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            allow_inspection: false  # reading the source is enough, and needs no TensorFlow
            docstring_style: null
            filters: public
            heading_level: 3
            inherited_members: [with_settings]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_labels: false
            show_root_heading: false  # api.md has the headings, so that it also reads in a checkout
            show_root_toc_entry: false
            show_signature_annotations: true
            show_source: false

nav:
  - index.md
  - Getting started:
      - tutorial.md
      - log-tutorial.md
      - migrating.md
  - Training:
      - jobs.md
      - envs.md
      - tensor-envs.md
      - defaults.md
      - constraints.md
      - memory.md
      - several-agents.md
      - datasets.md
      - tables.md
      - combinations.md
  - Getting results:
      - experiments.md
      - evaluating.md
      - shipping.md
      - off-policy-evaluation.md
      - tuning.md
  - Writing agents:
      - changing-an-agent.md
      - recipes.md
      - writing-a-module.md
      - model-based.md
      - hierarchies.md
  - Long and large jobs:
      - checkpoints.md
      - parallel.md
      - learners.md
      - stores.md
      - clusters.md
      - speed.md
  - Built-in agents:
      - agents/ppo.md
      - agents/dqn.md
      - agents/pqn.md
      - agents/sac.md
      - agents/tqc.md
      - agents/td3.md
      - agents/crossq.md
      - agents/muzero.md
      - agents/tdmpc2.md
      - agents/offline.md
      - agents/cwyc.md
      - buffers.md
  - Reference:
      - api.md
      - glossary.md
      - results.md
      - performance.md
      - architecture.md
