site_name: packcall
site_dir: build/site
strict: true
use_directory_urls: false  # So that the site also works from a folder.
validation: { omitted_files: warn, unrecognized_links: warn, anchors: warn }
theme: { name: readthedocs, highlightjs: false }

nav:
  - index.md
  - tutorial.md
  - How to:
      - how-to/deploy.md
      - how-to/android.md
      - how-to/coral.md
      - how-to/recipes.md
      - how-to/accuracy.md
      - how-to/sustained.md
      - how-to/sweep.md
      - how-to/quantize.md
      - how-to/compare.md
      - how-to/gate.md
      - how-to/lab.md
      - how-to/cpp.md
      - how-to/from-tvm.md
      - how-to/tune.md
      - how-to/from-pycoral.md
  - Reference:
      - reference/commands.md
      - reference/python.md
      - reference/results.md
      - reference/boards.md
      - reference/inputs.md
      - reference/recipes.md
      - reference/accuracy.md
      - reference/timing.md
      - reference/sweeps.md
      - reference/comparisons.md
      - reference/quantizing.md
      - reference/reports.md
      - reference/doctor.md
      - reference/models.md
      - reference/formats.md
      - reference/gpu.md
      - reference/edgetpu.md
      - reference/native.md
      - reference/sessions.md
      - reference/queue.md
      - reference/tested.md
  - Architecture:
      - architecture/index.md
      - architecture/protocol.md
      - architecture/security.md
      - architecture/performance.md
