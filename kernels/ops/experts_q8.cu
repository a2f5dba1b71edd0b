// Experts over GGUF's 8-bit and non-linear types.

#include "block_stage.h"
#include "experts_kernels.h"

#define DEFINE(suffix, Format) EXPERTS_KERNELS(q8_##suffix, Format, IntegerBlocks<Format, 8>)
FOR_EACH_FORMAT(DEFINE)
