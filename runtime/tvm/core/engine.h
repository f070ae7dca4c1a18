/* The `relax` engine. */
#ifndef PACKCALL_TVM_ENGINE_H
#define PACKCALL_TVM_ENGINE_H

#include "module.h"

extern const Engine relax_engine;

#endif
