format: jb-book
root: book/index
parts:
  - caption: Start here
    chapters:
      - file: notebooks/primer
      - file: notebooks/own_data
  - caption: Post-hoc detectors
    chapters:
      - file: notebooks/detectors_findings
        title: Findings
      - file: notebooks/detectors
        title: Experiment
  - caption: LoCoOp
    chapters:
      - file: notebooks/locoop_findings
        title: Findings
      - file: notebooks/locoop
        title: Experiment
  - caption: OCO
    chapters:
      - file: notebooks/oco_findings
        title: Findings
      - file: notebooks/oco
        title: Experiment
  - caption: VOS
    chapters:
      - file: notebooks/vos_findings
        title: Findings
      - file: notebooks/vos
        title: Experiment
      - file: notebooks/vos_cifar
        title: In a classifier
  - caption: The Invisible Gorilla
    chapters:
      - file: notebooks/gorilla_findings
        title: Findings
      - file: notebooks/gorilla
        title: Experiment
  - caption: Beyond the papers
    chapters:
      - file: notebooks/beyond_findings
        title: Findings
      - file: notebooks/beyond
        title: Experiment
      - file: notebooks/crossed
        title: Crossing the papers
  - caption: Speed
    chapters:
      - file: notebooks/speed_findings
        title: Findings
      - file: notebooks/speed
        title: Side by side
      - file: notebooks/speed_scale
        title: At scale
  - caption: Manual
    chapters:
      - file: book/rerun
      - file: book/data
      - file: book/scale
      - file: notebooks/in_full
      - file: book/own
      - file: book/library
      - file: book/detectors
      - file: book/prompts
      - file: book/slots
      - file: book/outliers
      - file: book/artefacts
      - file: book/architecture
      - file: book/api
      - file: book/references
