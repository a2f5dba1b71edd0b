// AddRmsNorm by itself. collective.cu has it after a sum over ranks.

#include "norm.h"

#define DEFINE(suffix, Format)                               \
    KERNEL(add_rms_norm_##suffix, AddRmsNorm<Format, false>) \
    KERNEL(add_rms_norm_narrow_##suffix, AddRmsNorm<Format, true>)
FOR_EACH_FORMAT(DEFINE)
