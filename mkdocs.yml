site_name: promptmill
site_description: Batch inference on vLLM
# The pages then also open straight from the disk.
use_directory_urls: false
hooks: [scripts/site_hook.py]
watch: [README.md, CHANGELOG.md, CONTRIBUTING.md, examples]

theme:
  name: mkdocs
  # The theme would load it from another host, so Pygments highlights the code during the build.
  highlightjs: false

markdown_extensions:
  - codehilite: {guess_lang: false, noclasses: true}

# With --strict, each of these fails the build.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
not_in_nav: /examples/

# The hook gives the site the layout of the repository, so these paths start at its root.
nav:
  - Home: README.md
  - docs/tutorial.md
  - docs/recipes.md
  - Guides:
      - docs/run.md
      - docs/files.md
      - docs/looking.md
      - docs/keep-warm.md
      - docs/reuse.md
      - docs/folders.md
      - docs/python.md
      - docs/pipelines.md
      - docs/labels.md
      - docs/api.md
  - Engines:
      - docs/engines.md
      - docs/hardware.md
      - docs/tune.md
      - docs/speculation.md
  - Operating:
      - docs/pools.md
      - docs/http.md
      - docs/deploy.md
      - docs/security.md
      - docs/troubleshooting.md
  - Background:
      - docs/guarantees.md
      - docs/performance.md
      - docs/scale.md
      - docs/architecture.md
      - CHANGELOG.md
      - CONTRIBUTING.md
  - Reference:
      - docs/reference/python.md
      - docs/reference/commands.md
