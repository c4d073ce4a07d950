// All that a generated kernel needs.
#pragma once
#include "arithmetic.h"
#include "elementary.h"
#include "random.h"
#include "simd.h"
#include "team.h"
