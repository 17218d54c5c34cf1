"""Finding and reading published weights and tokenizers. The models themselves do no I/O."""
