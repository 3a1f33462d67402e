// Every vendor intrinsic that a kernel may use, each with a portable twin.
#pragma once

#include "gpu/intrinsics/floats.h"
#include "gpu/intrinsics/integers.h"
#include "gpu/intrinsics/launch_order.h"
#include "gpu/intrinsics/memory.h"
#include "gpu/intrinsics/tensor_cores.h"
#include "gpu/intrinsics/warpgroups.h"
#include "gpu/intrinsics/warps.h"
