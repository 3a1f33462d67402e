// The math functions that kernels use, for a compiler that has no vendor's headers.
#pragma once

#define fabsf __builtin_fabsf
#define fmaf __builtin_fmaf
#define fmaxf __builtin_fmaxf
#define fminf __builtin_fminf
#define rintf __builtin_rintf
#define sqrtf __builtin_sqrtf
