name: oodlib
channels:
  - conda-forge
dependencies:
  - python=3.15
  - git
  - pip
  - pip:
      - --only-binary :all:
      - --constraint requirements.lock
      - --editable .[dev]
