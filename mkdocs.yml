site_name: loopax
site_description: Plain Python loops as native JAX operations.
strict: true
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__/
not_in_nav: /examples/

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - Porting: porting.md
  - Debugging: debugging.md
  - Kernels:
      - The language: language.md
      - Parallel loops: parallel.md
      - Derivatives: derivatives.md
      - JAX functions: jax-functions.md
      - JAX's libraries: libraries.md
      - Random numbers: random.md
      - Accuracy: accuracy.md
  - Foreign code:
      - CUDA C++ and PTX: cuda.md
      - Numba and CPU sections: numba.md
  - At scale:
      - On a GPU: gpu.md
      - Several devices: sharding.md
      - Export and caching: export.md
      - Performance: performance.md
  - API reference: api.md
  - Internals:
      - Architecture: architecture.md
      - Stored formats: formats.md

theme: readthedocs

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            show_root_heading: true
            show_source: false
            separate_signature: true
            show_overloads: false
            docstring_options: {returns_multiple_items: false}
