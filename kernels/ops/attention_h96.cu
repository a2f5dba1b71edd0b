// Tuned attention for heads of 96.

#include "attention_tile.h"

#define DEFINE(suffix, Format) ATTENTION_KERNELS(96, suffix, Format)
FOR_EACH_FORMAT(DEFINE)
