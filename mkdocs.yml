site_name: fakelowp
site_description: An accelerator's low-precision arithmetic, bit for bit, on a CPU
site_dir: build/site
strict: true
use_directory_urls: false  # So that the site can be read from a folder.
exclude_docs: |
  *.py
  __pycache__/
not_in_nav: /repository/
hooks: [docs/tools/pages.py]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # Fonts would come from the network.
  features: [navigation.sections, navigation.footer, content.code.copy]

extra_css: [tools/site.css]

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
            extensions: [docs/tools/docstrings.py]
            docstring_options: { warn_missing_types: false, returns_named_value: false, returns_multiple_items: false }
            docstring_section_style: list
            filters: ["!^_"]
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_labels: false
            show_root_toc_entry: false
            show_source: false

nav:
  - Overview: index.md
  - Tutorial: tutorial.md
  - Getting started: getting-started.md
  - Guides for models:
      - Which profile to pick: choosing-a-profile.md
      - Run a PyTorch model: pytorch.md
      - Find what goes wrong: debugging.md
      - Repair a model: tuning.md
      - Quantise: quantization.md
      - Why my GPU still differs: gpu-differs.md
      - Come from Caffe2: caffe2.md
      - Upgrade from 0.1.0: upgrading.md
  - Guides for devices:
      - Add a backend: extending.md
      - Test a kernel or a chip: testing.md
      - Test without equal bits: bounds.md
      - Keep results in golden files: golden.md
      - Find a device's faults: bring-up.md
      - Test C and Verilog: c-and-verilog.md
      - Describe a device: devices.md
      - Identify a device: probing.md
      - Record a device: capture.md
  - Concepts:
      - How a device rounds: concepts.md
      - Profiles, rules and formats: arithmetic.md
      - Glossary: glossary.md
  - Reference:
      - Python API:
          - fakelowp: api/fakelowp.md
          - fakelowp.ops: api/ops.md
          - fakelowp.testing: api/testing.md
          - fakelowp.torch: api/torch.md
          - fakelowp.caffe2: api/caffe2.md
          - fakelowp.errors: api/errors.md
      - Command line: command-line.md
      - Profile fields: profile-fields.md
      - Files: files.md
      - Operators: operators.md
      - Matrix units: matrix-units.md
      - Units as pseudocode: unit-algorithms.md
      - PyTorch on a CPU: torch-cpu.md
      - PyTorch on a GPU: torch-cuda.md
      - NNPI: nnpi.md
      - Evidence: evidence.md
      - Benchmarks: benchmarks.md
  - Development:
      - Contributing: CONTRIBUTING.md
      - Architecture: architecture.md
