"""The tuner's races: cases of real shapes, the candidates to try on them, and the processes that try them."""
