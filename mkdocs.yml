# Zensical's settings. `make docs` builds the site, from the pages that docs/stage.py gathers.
site_name: pca_gpu
site_description: Exact principal component analysis for data of any size
docs_dir: build/docs
site_dir: build/site
use_directory_urls: false # so that the pages also open as plain files
exclude_docs: SUMMARY.md

theme:
  font: false # the reader's own fonts, so that the site makes no outside request
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight, toc.integrate]

markdown_extensions:
  - tables
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      slugify: !!python/object/apply:pymdownx.slugs.slugify { kwds: { case: lower } } # the anchors that GitHub makes

plugins:
  - search
  - literate-nav
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: numpy
            docstring_section_style: list
            docstring_options: { warn_unknown_params: false }
            extensions: ["docs/stage.py:InheritFromCore"]
            filters: ["!^_", "!_$"] # fitted attributes are in the class's own docstring
            heading_level: 3
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
