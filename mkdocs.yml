site_name: fedwin
site_dir: build/site
strict: true
use_directory_urls: false  # so that the pages open from disk
theme:
  name: readthedocs
  highlightjs: false  # it would load from another host
hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__/
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            show_signature_annotations: true
            filters: ["!^_"]
nav:
  - index.md
  - tutorial.md
  - How to:
      - data.md
      - tasks.md
      - segmentation.md
      - volumes.md
      - bags.md
      - probes.md
      - models.md
      - study.md
      - new-hospital.md
      - adapt.md
      - deployment.md
      - hospital.md
      - docker/README.md
      - runtimes.md
      - gpu.md
      - python.md
      - flower.md
      - CONTRIBUTING.md
  - Reference:
      - glossary.md
      - configuration.md
      - keys.md
      - api.md
      - images.md
      - layers.md
      - privacy.md
      - architecture.md
      - CHANGELOG.md
  - Method and results:
      - method.md
      - results.md
      - papers.md
      - performance.md
