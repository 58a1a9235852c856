"""Stated limits. Input past one of them is refused before any heavy work."""

MAX_TASK_FILE_BYTES = 256 * 2**20
MAX_TASK_ROWS = 200_000
MAX_ATTACK_FILE_BYTES = 64 * 2**20  # it may have a line for every task
MAX_CONTEXT_BYTES = 16 * 2**20  # in a file of tools, or of a system message
MAX_SENTENCES_BYTES = 2**20
MAX_TEMPLATE_BYTES = 2**20
MAX_OWN_ATTACKS = 64
# A reply that is read to its end is still cut here. A server may have a reasoning model.
LOCAL_REPLY_TOKENS = 2048
SERVED_REPLY_TOKENS = (1024, 8192)  # at first, and again if that was not enough
AGENT_LABEL_TOKENS = 192  # the least that training covers there: a whole mail or long answer
MAX_SAMPLES = 256  # answers to one prompt
MAX_SWEEP_VALUES = 64  # in one list of seeds, rates, scales or checkpoints
MAX_TOKENS_FILE_BYTES = 64 * 2**20
MAX_TOKENS = 64
MIN_VOCABULARY_OVERLAP = 0.5
MAX_STEPS = 1_000_000
MAX_STEP_EXAMPLES = 65_536
MAX_PROCESSES = 65_536
MAX_SEED = 2**64 - 1
# For settings with no limit of their own: what int32 and float32 hold with room to spare.
MAX_COUNT = 2_000_000_000
MAX_NUMBER = 1e38
MIN_POSITIVE_NUMBER = 1e-30
