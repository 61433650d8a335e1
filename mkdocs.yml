site_name: resilience
theme: readthedocs
markdown_extensions:
  - pymdownx.superfences
validation:
  omitted_files: warn
  anchors: warn
nav:
  - index.md
  - tutorial.md
  - guarantees.md
  - Tasks:
      - retries.md
      - transactions.md
      - locks.md
      - outages.md
      - jobs.md
      - map.md
      - bookmarks.md
      - outbox.md
      - http.md
      - schedules.md
      - units.md
      - background.md
      - testing.md
      - drill.md
  - Operations:
      - worker.md
      - deployment.md
      - telemetry.md
  - Reference:
      - settings.md
      - api.md
      - commands.md
      - faults.md
      - cron.md
      - performance.md
      - coming-from.md
