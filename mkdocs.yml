site_name: paramhub
site_description: A parameter server for PyTorch and NumPy
strict: true
use_directory_urls: false  # The site then also works from a folder, with no server.
validation: {links: {anchors: warn, unrecognized_links: warn}, nav: {omitted_files: warn}}
hooks: [tools/site_hooks.py]

theme:
  name: material
  font: false  # The pages load nothing from elsewhere.
  features: [navigation.sections, navigation.footer, content.code.copy]

markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true}

extra_css: [wide.css]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            extensions: ["tools/site_hooks.py:Signatures"]
            docstring_section_style: list
            docstring_options: {warn_missing_types: false, warn_unknown_params: false, returns_multiple_items: false, returns_named_value: false}
            filters: ["!^_"]
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_labels: false
            show_root_heading: true
            show_root_full_path: false
            show_source: false

nav:
  - index.md
  - How to:
      - pytorch.md
      - guide.md
      - fit.md
      - files.md
      - recommender.md
      - serving.md
      - large-tables.md
      - slow-links.md
      - secure.md
      - faults.md
      - statistics.md
      - coming-from.md
  - Deploy:
      - deployment.md
      - ray.md
      - spark.md
      - by-hand.md
      - slurm.md
      - kubernetes.md
  - Concepts:
      - sync-modes.md
      - security.md
      - performance.md
      - checks.md
      - glossary.md
  - Reference:
      - reference/index.md
      - reference/clusters.md
      - reference/workers.md
      - reference/tables.md
      - reference/rules.md
      - reference/models.md
      - reference/stats.md
      - reference/errors.md
      - reference/torch.md
      - reference/tabular.md
      - reference/commands.md
      - reference/tables-in-detail.md
      - reference/pytorch-in-detail.md
      - reference/faults-in-detail.md
      - reference/files-in-detail.md
      - reference/fit-in-detail.md
      - reference/secure-protocol.md
      - reference/figures.md
      - reference/limits.md
      - formats.md
  - Develop:
      - architecture.md
      - contributing.md
