/* The two engines that run a TFLite model. */
#ifndef PACKCALL_TFLITE_ENGINES_H
#define PACKCALL_TFLITE_ENGINES_H

#include "file.h"
#include "module.h"

extern const Engine native_engine, interpreter_engine;

/* Whether this process has Python, and packcall's runtime in it. */
bool has_interpreter(void);

/* Finds, tries and opens the delegate that the options ask for, for the interpreter engine. */
int delegation_open(Model *model, const Options *options);

/* What runs where, as a map; or None for a model that has no delegate. */
PCValue delegation_placement(const Model *model);

#endif
