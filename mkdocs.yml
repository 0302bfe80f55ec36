site_name: opgraft
# Pages link to each other as they do in the repository.
docs_dir: .
site_dir: ../site
use_directory_urls: false
exclude_docs: |
  /*
  !/README.md
  !/CHANGELOG.md
  !/CONTRIBUTING.md
  !/docs/
  !/examples/
  __pycache__/

strict: true
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, navigation.footer]

plugins:
  - search
  - same-dir
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            heading_level: 3
            members_order: source
            show_root_heading: true
            show_root_full_path: false
            show_bases: false
            show_source: false
            separate_signature: true

markdown_extensions:
  - toc: { permalink: true, toc_depth: 3 }
  - pymdownx.highlight
  - pymdownx.superfences

nav:
  - README.md
  - Guides:
      - docs/guides/generate.md
      - docs/guides/measure.md
      - docs/guides/quantised.md
      - docs/guides/adapter.md
      - docs/guides/onnx.md
      - docs/guides/checking.md
      - docs/guides/device.md
      - docs/guides/pattern.md
  - Look-up:
      - docs/glossary.md
      - docs/api.md
      - docs/performance.md
  - Running models:
      - docs/generate.md
      - docs/torch-compile.md
      - docs/export.md
      - docs/onnx.md
  - What is replaced:
      - docs/patterns.md
      - docs/quantised.md
      - docs/experts.md
  - Evidence:
      - docs/reports.md
      - docs/benchmarks.md
      - docs/equivalence.md
  - Devices:
      - docs/targets.md
      - docs/tuning.md
      - docs/rules.md
      - docs/vulkan.md
      - docs/emit.md
  - Your own code:
      - docs/extending.md
      - docs/functional.md
  - The project:
      - CHANGELOG.md
      - CONTRIBUTING.md
      - docs/architecture.md
