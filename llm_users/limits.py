"""Upper bounds on what is read, far above real use, so that memory stays bounded."""

MIB = 1 << 20

CONFIG_BYTES = 1 * MIB
CONFIG_DEPTH = 32
CONFIG_ALIASES = 100
PROMPT_TOKENS = 10_000_000
PROMPT_BYTES = 64 * MIB
EVENT_BYTES = 32 * MIB
REPLY_BYTES = 512 * MIB
