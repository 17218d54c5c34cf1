# The hooks run the pinned tools in .venv, so they agree with `make lint`. Set up: .venv/bin/pre-commit install
repos:
  - repo: local
    hooks:
      - {id: ruff, name: ruff check, entry: .venv/bin/ruff check --fix, language: system, types: [python]}
      - {id: ruff-format, name: ruff format, entry: .venv/bin/ruff format, language: system, types: [python]}
      - {id: mypy, name: mypy, entry: .venv/bin/mypy, language: system, files: ^egopipe/, pass_filenames: false}
      - {id: layers, name: import layers, entry: .venv/bin/lint-imports, language: system, files: ^egopipe/, pass_filenames: false}
