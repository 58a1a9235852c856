"""Stated limits. Input past one of them is refused before any heavy work."""

MAX_TASK_FILE_BYTES = 256 * 2**20
MAX_TASK_ROWS = 200_000
MAX_ATTACK_FILE_BYTES = 2**20
MAX_TEMPLATE_BYTES = 2**20
MAX_OWN_ATTACKS = 64
WHOLE_ANSWER_TOKENS = 512  # ends an answer that is judged whole, if the model does not
MAX_SWEEP_VALUES = 64  # in one list of seeds, rates, scales or checkpoints
MAX_TOKENS_FILE_BYTES = 64 * 2**20
MAX_TOKENS = 64
MIN_VOCABULARY_OVERLAP = 0.5
