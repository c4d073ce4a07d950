// All that a generated kernel needs.
#pragma once
#include "arithmetic.h"
#include "bits.h"
#include "contraction.h"
#include "elementary.h"
#include "loops.h"
#include "random.h"
#include "simd.h"
#include "team.h"
