// Products of signed bytes, for the architecture at hand. Only W8A8 includes it.
//
// `multiply_int8` is a format's `multiply` with two bytes in place of each 16-bit element, so the same loads
// feed it. Its sums are the bits of 32-bit integers.
#pragma once

#ifdef __NVPTX__
#include "nvidia_int8.h"
#else
#include "gfx90a_int8.h"
#endif
