/* The `onnxruntime` engine. */
#ifndef PACKCALL_ONNX_ENGINE_H
#define PACKCALL_ONNX_ENGINE_H

#include "module.h"

extern const Engine onnxruntime_engine;

PCValue engine_placement(const Model *model);

#endif
