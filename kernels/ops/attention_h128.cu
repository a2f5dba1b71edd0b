// Tuned attention for heads of 128.

#include "attention_tile.h"

#define DEFINE(suffix, Format) ATTENTION_KERNELS(128, suffix, Format)
FOR_EACH_FORMAT(DEFINE)
