// Experts over GGUF's types of up to 4 bits.

#include "block_stage.h"
#include "experts_kernels.h"

#define DEFINE(suffix, Format) EXPERTS_KERNELS(q4_##suffix, Format, IntegerBlocks<Format, 4>)
FOR_EACH_FORMAT(DEFINE)
