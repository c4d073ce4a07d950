site_name: torchkiln
site_description: A compiler, a text generation engine, a tuner, data echoing and a model server for PyTorch
site_dir: build/site
use_directory_urls: false  # So that the pages also open from the disk.
strict: true
hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__/

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # The default fonts would come from another host.
  icon:
    logo: material/fire
  features: [navigation.tabs, navigation.footer, navigation.top, content.code.copy, search.highlight]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default, primary: deep orange, accent: deep orange}
    - {media: "(prefers-color-scheme: dark)", scheme: slate, primary: deep orange, accent: deep orange}
extra_css: [style.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [build/api]  # Made by docs/hooks.py.
          options:
            allow_inspection: false  # The source is read and never imported, so the build needs no torch.
            filters: ["!^_", "^__call__$"]
            heading_level: 2
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            line_length: 90
            show_if_no_docstring: true
            show_root_heading: true
            show_root_full_path: false
            show_signature_annotations: true
            show_source: false
            docstring_options: {warn_missing_types: false}

nav:
  - Start:
      - Overview: index.md
      - getting-started/install.md
      - getting-started/together.md
      - Changelog: CHANGELOG.md
  - Compiling:
      - compiling/index.md
      - compiling/training.md
      - compiling/libraries.md
      - compiling/freezing.md
      - compiling/quantization.md
      - compiling/export.md
      - compiling/algebra.md
      - compiling/gpu.md
      - compiling/explain.md
      - compiling/cache.md
      - compiling/from-inductor.md
  - Generating:
      - generating/index.md
  - Tuning:
      - tuning/index.md
      - tuning/search.md
      - tuning/workers.md
      - tuning/service.md
      - tuning/from-optuna.md
  - Echoing:
      - echoing/index.md
  - Serving:
      - serving/index.md
      - serving/openai.md
      - serving/requests.md
      - serving/overlap.md
      - serving/workflows.md
      - serving/tuning.md
      - serving/operations.md
      - serving/cluster.md
      - serving/routing.md
      - serving/from-torchserve.md
  - Reference:
      - reference/contract.md
      - reference/operators.md
      - reference/processors.md
      - reference/server-settings.md
      - reference/server-protocols.md
      - reference/studies-api.md
      - reference/formats.md
      - Python API:
          - reference/python/torch_ext.md
          - reference/python/tuning.md
          - reference/python/data.md
          - reference/python/serving.md
  - Internals:
      - internals/architecture.md
      - internals/compiler.md
      - internals/passes.md
      - internals/engine.md
      - internals/gp-bandit.md
      - internals/testing.md
      - Contributing: CONTRIBUTING.md
  - Benchmarks:
      - benchmarks/index.md
      - benchmarks/compiler.md
      - benchmarks/frozen.md
      - benchmarks/int8.md
      - benchmarks/weights.md
      - benchmarks/algebra.md
      - benchmarks/threads.md
      - benchmarks/gpu.md
      - benchmarks/generation.md
      - benchmarks/tuning.md
      - benchmarks/echoing.md
      - benchmarks/serving.md
      - benchmarks/cluster.md
