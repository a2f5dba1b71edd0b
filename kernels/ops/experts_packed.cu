// Experts over 4-bit and 8-bit weights.

#include "experts_kernels.h"

#define DEFINE(suffix, Format)                                       \
    EXPERTS_KERNELS(int4_##suffix, Format, PackedWeights<Format, 4>) \
    EXPERTS_KERNELS(int8_##suffix, Format, PackedWeights<Format, 8>)
FOR_EACH_FORMAT(DEFINE)
