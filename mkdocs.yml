site_name: raybatch
strict: true
use_directory_urls: false   # so that the site can be read from a disk
theme:
  name: readthedocs
  highlightjs: false        # it would be loaded from another host
extra_css: [site.css]
hooks: [tools/mkdocs_hook.py]
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - index.md
  - Guides:
      - guides/classifier.md
      - guides/logs.md
      - guides/passages.md
      - guides/ensemble.md
  - Setting up a job:
      - choosing.md
      - corpora.md
      - models.md
      - served.md
      - vocabulary.md
      - python.md
  - Reading the results:
      - report.md
      - output.md
  - Running in production:
      - nightly.md
      - retention.md
      - gpus.md
      - cluster.md
      - troubleshooting.md
  - Reference:
      - reference/job.md
      - reference/commands.md
      - reference/scores.md
      - reference/columns.md
      - reference/report.md
  - Background:
      - results.md
      - speed.md
      - architecture.md
      - engine.md
      - contributing.md
      - changelog.md
